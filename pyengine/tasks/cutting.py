"""Fitting texts into a context, for callers who ask for that."""

from pyengine.text import Tokenizer

_CHARACTERS_PER_TOKEN = 16  # a first guess that is seldom too low
_UNSETTLED = 128  # the last tokens of a part of a text may differ from those of the whole


def leading_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    """At least the first `count` tokens of plain text, without tokenizing all of a huge one."""
    size = _CHARACTERS_PER_TOKEN * (count + _UNSETTLED)
    while True:
        tokens = tokenizer.encode_parts([text[:size]])
        if size >= len(text) or len(tokens) > count + _UNSETTLED:
            return tokens
        size *= 2


def shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How much two texts of these lengths keep. As in transformers, the longer gives way first."""
    shorter = min(first, second, room // 2)
    longer = min(max(first, second), room - shorter)
    return (longer, shorter) if first > second else (shorter, longer)
