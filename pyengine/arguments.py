"""Checks of a caller's arguments that several parts share."""

import operator
from collections.abc import Collection, Mapping


def checked_token_id(token: int, vocabulary_size: int, name: str = "token id") -> int:
    if not 0 <= operator.index(token) < vocabulary_size:
        raise ValueError(f"{name} {token} is outside the vocabulary (0 to {vocabulary_size - 1})")
    return int(token)


def check_count(name: str, value: int | None, most: int, least: int = 1) -> None:
    if value is None:
        return
    if not isinstance(value, int) or isinstance(value, bool):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not least <= value <= most:
        raise ValueError(f"{name} must be from {least} to {most}, not {value}")


def hint_for(name: str, known: Collection[str], elsewhere: Mapping[str, str]) -> str:
    """What to tell someone who gave an unknown keyword.

    Each key of `elsewhere` lists keywords of other libraries, with spaces between them.
    """
    from difflib import get_close_matches

    for names, advice in elsewhere.items():
        if name in names.split():
            return advice
    if close := get_close_matches(name, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(known)}"
