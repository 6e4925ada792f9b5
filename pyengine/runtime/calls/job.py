"""Embedding or scoring in the background, for callers that must be able to give up."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future
from contextlib import closing
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pyengine.errors import Error
from pyengine.runtime.calls import shutdown
from pyengine.runtime.calls.handle import Handle
from pyengine.runtime.engine import settle
from pyengine.runtime.request import FORKED

if TYPE_CHECKING:
    from pyengine.runtime.feed import Feeder

T = TypeVar("T")


class Job(Handle, Generic[T]):
    """A call under way. `result()`, or `await job`, gives what it returns or raises.

    The work stops when the job is closed or dropped, and when a wait for it is interrupted or
    cancelled.
    """

    def __init__(self, feeder: Feeder, work: Callable[[], T]) -> None:
        self._feeder = feeder
        self._process = os.getpid()
        self._future: Future[T] = Future()
        self._future.set_running_or_notify_cancel()  # so only the thread settles it
        # Not on a pool, whose threads a few long jobs would keep from everybody else.
        arguments = (self._future, work)
        threading.Thread(target=_run, args=arguments, name="pyengine job", daemon=True).start()

    @property
    def prompt_tokens(self) -> int:
        """The tokens that it has taken in so far. It does not wait."""
        return self._feeder.tokens_fed

    def result(self) -> T:
        with closing(self):
            return self._own_future().result()

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        with closing(self):
            return (yield from asyncio.wrap_future(self._own_future()).__await__())

    def close(self) -> None:
        """Stop the work. It does not block, and may be called from any thread."""
        self._feeder.cancel()

    def _own_future(self) -> Future[T]:
        if self._process != os.getpid() and not self._future.done():
            raise Error(FORKED)
        return self._future


def _run(future: Future[T], work: Callable[[], T]) -> None:
    try:
        with shutdown.awaited_at_exit():
            settle(future, work)
    except SystemExit:  # an exit handler started the job, and would wait for it for ever
        future.set_exception(Error("A job cannot start at exit. Use the blocking call."))
