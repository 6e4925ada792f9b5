"""Ending a program while calls are under way.

Python ends daemon threads wherever they are, and one that is inside llguidance or tokenizers then
takes the process down. So at exit the work is stopped, and we wait until no thread is in it.
"""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from pyengine.runtime.engine import engine
from pyengine.runtime.request import Request

_MOST_SECONDS = 10  # to wait for other threads, which may be stuck in the program's own code

_requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
_awaited: set[object] = set()
_exiting_thread: threading.Thread | None = None

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_awaited.clear)


def register() -> None:
    """Handlers run in reverse order, so ours now runs before those of all that is loaded."""
    atexit.unregister(_stop_everything)
    atexit.register(_stop_everything)


def cancel_at_exit(request: Request) -> None:
    _requests[id(request)] = request
    end_thread_if_exiting()


def end_thread_if_exiting() -> None:
    """The program's own exit handlers may still use a model. Daemon threads end quietly."""
    if _exiting_thread not in (None, threading.current_thread()):
        raise SystemExit


@contextmanager
def awaited_at_exit() -> Iterator[None]:
    mark = object()
    _awaited.add(mark)
    try:
        end_thread_if_exiting()
        yield
    finally:
        _awaited.discard(mark)


def _stop_everything() -> None:
    global _exiting_thread
    _exiting_thread = threading.current_thread()
    for reference in _requests.valuerefs():
        if (request := reference()) is not None:
            request.cancel()
    deadline = time.monotonic() + _MOST_SECONDS
    while _awaited and time.monotonic() < deadline:
        time.sleep(0.002)
    engine.wait_until_idle()
