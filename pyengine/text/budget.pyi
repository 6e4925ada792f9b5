from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

_Value = TypeVar("_Value")

SECONDS: float
SECONDS_A_MESSAGE: float
MAX_CHARACTERS: int

class Overrun(Exception):
    """A template asked for more than any chat needs."""

class Budget:
    """What is left for rendering one conversation. The checks below draw on the one entered."""

    def __init__(self, messages: Sequence[Any]) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

def added(*terms: Any) -> Any:
    """The sum of a chain such as `a + b + c`. Text is measured before it is made."""

def built(value: _Value) -> _Value:
    """Charge for a new value."""

def written(value: object) -> str:
    """Charge for a value's text."""

def timed(value: _Value) -> _Value:
    """Look at the clock, after work that builds nothing."""

def steps(items: Iterable[_Value]) -> Iterator[_Value]:
    """Look at the clock before each item."""

def output(pieces: Iterable[str]) -> str:
    """The pieces joined, unless they come to more than `MAX_CHARACTERS`."""

def check_size(size: int) -> None: ...
def size_of(value: object) -> int:
    """About how long a value is as text. Shared parts count each time, as they would print."""
