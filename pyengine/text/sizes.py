"""How large the values that a template is given, or makes, may be."""

import math
from collections.abc import MappingView

MAX_CHARACTERS = 2**24
MAX_INTEGER_BITS = 4096
_MEMBER = 16  # what a member of a list or dict counts for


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
