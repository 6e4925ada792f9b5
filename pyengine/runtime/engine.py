"""The one thread of the process that runs models, since OpenMP keeps a team for each caller."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import TypeVar

T = TypeVar("T")


def settle(future: Future[T], function: Callable[[], T]) -> None:
    """Give `future` the function's result or its error."""
    try:
        future.set_result(function())
    except BaseException as error:  # a panic in a Rust library is no Exception
        future.set_exception(error)


class Engine:
    """Runs jobs in order. A job with more to do posts itself again, so models take turns."""

    _jobs: SimpleQueue[Callable[[], None]]
    _thread: threading.Thread | None
    _running: threading.Lock
    _started: threading.Event

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._pause, after_in_parent=self._resume, after_in_child=self._reset
            )

    def post(self, job: Callable[[], None]) -> None:
        """Queue a job, which must not raise."""
        if self._thread is None:
            self._start()
        self._jobs.put(job)

    def call(self, function: Callable[[], T]) -> T:
        """Run a function between two steps, and wait for its result."""
        if threading.current_thread() is self._thread:
            return function()
        future: Future[T] = Future()
        self.post(partial(settle, future, function))
        return future.result()

    def wait_until_idle(self) -> None:
        while self._thread is not None and not self.call(self._jobs.empty):
            pass

    def _start(self) -> None:
        try:
            threading.Thread(target=self._run, name="pyengine", daemon=True).start()
        except RuntimeError as error:
            raise MemoryError(f"The system refuses a thread to run the model on: {error}") from None
        self._started.wait()

    def _run(self) -> None:
        # Several may start: for callers that came at once, or after Ctrl-C cut a start short.
        if not self._running.acquire(blocking=False):
            return
        self._thread = threading.current_thread()
        self._started.set()
        while True:
            self._jobs.get()()

    def _reset(self) -> None:
        # libgomp's team does not survive a fork, but a new thread gets a new team.
        self._jobs = SimpleQueue()
        self._thread = None
        self._running = threading.Lock()
        self._started = threading.Event()
        self._forking = threading.Lock()
        self._forked = threading.Event()

    def _pause(self) -> None:
        """Hold the engine between jobs, so that a child inherits no half-made state."""
        self._forking.acquire()
        if self._thread in (None, threading.current_thread()):
            return
        # New events each time: the next fork may begin before the engine has woken from this one.
        paused = threading.Event()
        self._forked = forked = threading.Event()

        def wait_for_fork() -> None:
            paused.set()
            forked.wait()

        self.post(wait_for_fork)
        paused.wait()

    def _resume(self) -> None:
        self._forked.set()
        self._forking.release()


engine = Engine()
