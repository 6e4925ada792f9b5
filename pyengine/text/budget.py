"""The time that a template may take over one chat, and the size of what it may make."""

import math
from collections.abc import Iterator, MappingView
from contextlib import contextmanager
from contextvars import ContextVar
from time import monotonic, thread_time

SECONDS = 2.0
SECONDS_A_MESSAGE = 0.02  # some real templates search the whole chat for each message
MAX_CHARACTERS = 2**24
MAX_INTEGER_BITS = 4096

_MEMBER = 16  # what a member of a list or dict counts for


class Overrun(Exception):
    """A template went past one of the limits."""


class Budget:
    """All the renderings of a chat share one. It counts CPU time, and not time spent waiting."""

    def __init__(self, messages: int) -> None:
        self.seconds = self._left = SECONDS + SECONDS_A_MESSAGE * messages

    @contextmanager
    def charged(self) -> Iterator[None]:
        """Charges the rendering within to this budget."""
        self.written = 0.0
        self.earliest_end = monotonic() + self._left  # this clock is cheaper to read
        self.cpu_deadline = thread_time() + self._left
        previous = _current.set(self)
        try:
            check_time()
            yield
        finally:
            _current.reset(previous)
            self._left = self.cpu_deadline - thread_time()


# Jinja tries filters on constants while it compiles. There is no budget then, so that fails.
_current: ContextVar[Budget] = ContextVar("budget")


def check_time() -> None:
    budget = _current.get()
    if monotonic() > budget.earliest_end and thread_time() > budget.cpu_deadline:
        raise Overrun(f"it ran for more than {budget.seconds:.0f} seconds")


def check_size(size: float) -> None:
    if size > MAX_CHARACTERS:
        raise Overrun(f"it makes a value of more than {MAX_CHARACTERS} characters")


def count_written(value: object) -> object:
    """Counts output as it is made, since a macro holds all of its own until it returns."""
    budget = _current.get()
    budget.written += size_of(value)
    check_size(budget.written / 8)  # nested macros write the same text several times
    return value


def size_of(value: object) -> float:
    """About how many characters `value` prints as. Counting stops once past the limit."""
    size = 0
    pending = [value]
    while pending and size <= MAX_CHARACTERS:
        value = pending.pop()
        if isinstance(value, (str, bytes)):
            size += len(value)
        elif isinstance(value, int):
            if value.bit_length() > MAX_INTEGER_BITS:
                return math.inf
        elif isinstance(value, (list, tuple, dict, MappingView)):
            size += _MEMBER * len(value)
            pending += value.items() if isinstance(value, dict) else value  # type: ignore[arg-type]
    return size
