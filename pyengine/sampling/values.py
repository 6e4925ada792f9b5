"""Where the values of a constrained reply begin and end.

llguidance knows what may come next, but not what it means. Quotes and punctuation are enough to
tell one value from the next in JSON and in every notation of tool calls. A mistake here can cost
a search its chance, but never makes a reply invalid.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

_BACKSLASH, _NEWLINE, _SPACE = b"\\\n "
_PUNCTUATION = b"{}[](),:=<>\n"
_WORD_CHARACTER = re.compile(rb"[\w\x80-\xff]")


class Place(Enum):
    """What the text so far ends within."""

    BETWEEN = auto()  # no value
    WORD = auto()  # a value without quotes, such as a number
    STRING = auto()
    ESCAPE = auto()  # a string, just after a backslash
    SINGLE_QUOTED = auto()  # a string as Python writes one
    SINGLE_ESCAPE = auto()
    WHOLE = auto()  # a reply that is a single value, such as one of some choices


_QUOTES = {Place.STRING: ord('"'), Place.SINGLE_QUOTED: ord("'")}
_ESCAPES = {Place.STRING: Place.ESCAPE, Place.SINGLE_QUOTED: Place.SINGLE_ESCAPE}
_RESUMED = {escape: string for string, escape in _ESCAPES.items()}
_UP_TO_QUOTE = {
    Place.STRING: re.compile(rb'(?:[^"\\]|\\.)*"'),
    Place.SINGLE_QUOTED: re.compile(rb"(?:[^'\\]|\\.)*'(?![a-z])"),
}
_APOSTROPHE = re.compile(rb"'(?=[a-z])")


class Reading(NamedTuple):
    place: Place
    ended: bool  # the text held a quote, punctuation, or the space after a word


def read(place: Place, text: bytes) -> Reading:
    """Where a token's text leads from `place`."""
    if place is Place.WHOLE:
        return Reading(place, ended=False)
    ended = False
    for index, byte in enumerate(text):
        if place is Place.SINGLE_QUOTED and _APOSTROPHE.match(text, index):
            continue
        before, place = place, _after(place, byte)
        opens_string = place in _QUOTES and before in (Place.BETWEEN, Place.WORD)
        leading_space = before is Place.BETWEEN and byte == _SPACE
        ended |= opens_string or (place is Place.BETWEEN and not leading_space)
    return Reading(place, ended)


def _after(place: Place, byte: int) -> Place:
    if place in _RESUMED:
        return _RESUMED[place]
    if place in _QUOTES:
        # JSON's strings hold no raw line break, so that quote was a stray one in prose.
        if byte in (_QUOTES[place], _NEWLINE):
            return Place.BETWEEN
        return _ESCAPES[place] if byte == _BACKSLASH else place
    if byte == _QUOTES[Place.STRING]:
        return Place.STRING
    if byte == _QUOTES[Place.SINGLE_QUOTED] and place is Place.BETWEEN:
        return Place.SINGLE_QUOTED
    return Place.BETWEEN if byte == _SPACE or byte in _PUNCTUATION else Place.WORD


class Endings:
    """The tokens of a vocabulary that end a value alike, whatever they go on to say.

    A model that would write another key ends a string with `",`. Where only `"}` is valid, it
    still means that the string is over.
    """

    def __init__(self, spellings: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        self._spellings = spellings
        self._end_tokens = list(end_tokens)
        self._after_word = list(end_tokens)
        self._after_string: defaultdict[tuple[Place, bytes], list[int]] = defaultdict(list)
        for token, text in enumerate(spellings):
            if text and text[0] in _PUNCTUATION:
                self._after_word.append(token)
            for place, quote in _QUOTES.items():
                if quote in text and (ending := _UP_TO_QUOTE[place].match(text)):
                    self._after_string[place, ending[0]].append(token)

    def alike(self, token: int, place: Place) -> list[int]:
        """Those that end the value at `place` as `token` does, if it does end it."""
        text = self._spellings[token]
        if place in _QUOTES:
            ending = _UP_TO_QUOTE[place].match(text)
            return self._after_string[place, ending[0]] if ending else []
        if place is Place.BETWEEN or place in _RESUMED or _WORD_CHARACTER.match(text):
            return []
        return self._after_word if place is Place.WORD else self._end_tokens
