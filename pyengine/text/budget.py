"""The time and memory that rendering a template may take."""

import re
import time
from collections.abc import Iterable, Iterator, MappingView, Sequence
from functools import cached_property, reduce
from typing import Any

SECONDS = 2.0
MAX_CHARACTERS = 2**24  # in the output, and in any value on the way to it
_FOR_ANY_CHAT = 8 * MAX_CHARACTERS  # in all the values together
_SECONDS_A_MESSAGE = 0.02  # some real templates search the whole chat for each message
_MAX_INTEGER_BITS = 4096
_MAX_FORMAT = 4096
_ITEM = 16  # what a member of a list or dict counts for, in characters

# Filters and methods whose result can be as large as their subject times an argument,
_GROWING = frozenset({
    "batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "to_bytes",
    "tojson", "translate", "urlize", "wordwrap", "zfill",
})  # fmt: skip
# and those that can take that many steps.
_SLOW = frozenset({"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"})
_WIDE_FIELD = re.compile(r"%[^a-z%]*?(\*|\d{4})|\)[^a-z%]?\d{4}|\{[^{}]*:[^{}]*(\{|\d{4})")


class Overrun(Exception):
    """A template asked for more than any chat needs."""


class Budget:
    """What is left for rendering one conversation."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._seconds = SECONDS + _SECONDS_A_MESSAGE * len(messages)
        # CPU time decides, so that a busy machine does not count. The clock is cheaper to read.
        self._earliest = time.monotonic() + self._seconds
        self._deadline = time.thread_time() + self._seconds
        self._messages, self._made = messages, 0

    def spend(self, size: int = 0) -> None:
        check_size(size)
        self._made += size
        if self._made > _FOR_ANY_CHAT and self._made > _FOR_ANY_CHAT + self._for_this_chat:
            raise Overrun("it makes too much text")
        if time.monotonic() > self._earliest and time.thread_time() > self._deadline:
            raise Overrun(f"it ran for more than {self._seconds:.0f} seconds")

    def added(self, *terms: Any) -> Any:
        """The sum of a chain such as `a + b + c`. Text is measured before it is made."""
        size = 0
        for term in terms:
            if type(term) is not str:
                return reduce(lambda left, right: self.built(left + right), terms)
            size += len(term)
        self.spend(size)
        return "".join(terms)

    def built(self, value: Any) -> Any:
        self.spend(len(value) if type(value) is str else size_of(value))
        return value

    def written(self, value: Any) -> Any:
        return self.built(str(value))

    def timed(self, value: Any) -> Any:
        self.spend()
        return value

    def steps(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self.spend()
            yield item

    @cached_property
    def _for_this_chat(self) -> int:
        return 4 * len(self._messages) * size_of(self._messages)


def check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise Overrun(f"it makes a text of more than {MAX_CHARACTERS} characters")


def size_of(value: Any) -> int:
    """About how long a value is as text. Shared parts count each time, as they would print."""
    if isinstance(value, str):
        return len(value)
    size, pending = 0, [value]
    while pending and size <= MAX_CHARACTERS:
        value = pending.pop()
        if isinstance(value, (str, bytes)):
            size += len(value)
        elif isinstance(value, int):
            _check_bits(value.bit_length())
            size += value.bit_length() // 3
        elif isinstance(value, (list, tuple, dict, set, MappingView)):
            size += _ITEM * len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value  # type: ignore[arg-type]
    return size


def _check_bits(bits: int) -> None:
    if bits > _MAX_INTEGER_BITS:
        raise Overrun("it makes a huge number")


def foresee(name: str, subject: Any, arguments: Sequence[Any]) -> None:
    """Refuse a filter, method or operator that could overrun in one go, out of a budget's sight."""
    if arguments and (name in _GROWING or name in _SLOW):
        factors = (abs(item) if isinstance(item, int) else size_of(item) for item in arguments)
        work = max(size_of(subject), 1) * max(factors)
        check_size(work // 64 if name in _SLOW else work)
    elif name == "replace":
        old = arguments[0] if arguments and isinstance(arguments[0], str) else ""
        check_size(str(subject).count(old) * size_of(list(arguments)))
    elif name == "join":
        check_size(len(subject) * size_of(list(arguments)))
    elif name == "sum":
        check_size(len(subject) * size_of(subject) // 64)
    elif name in ("format", "format_map", "%") and isinstance(subject, (str, bytes)):
        layout = str(subject)
        if len(layout) > _MAX_FORMAT or _WIDE_FIELD.search(layout):
            raise Overrun("it formats a huge field")
        check_size((layout.count("%") + layout.count("{")) * size_of(list(arguments)))
    elif name == "*":
        for items, times in (subject, *arguments), (*arguments, subject):
            if isinstance(times, int) and not isinstance(items, int):
                check_size(size_of(items) * times)
    elif name == "**" and isinstance(subject, int) and isinstance(arguments[0], int):
        _check_bits(subject.bit_length() * arguments[0])
