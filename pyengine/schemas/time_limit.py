"""A schema may be a stranger's, and a short one can ask for endless work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_deadline: ContextVar[float | None] = ContextVar("deadline", default=None)


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Counts the thread's CPU time, so that a busy machine fails no sooner than an idle one."""
    before = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(before)


def seconds_left() -> float | None:
    """None outside a limit. Raises TimeoutError once the time is used up."""
    deadline = _deadline.get()
    if deadline is None:
        return None
    left = deadline - time.thread_time()
    if left <= 0:
        raise TimeoutError
    return left
