"""Finding the tokens that are matched whole, before text is cut into words."""

import re
import unicodedata
from collections.abc import Mapping, Set

from pyengine.text.vocabulary import Vocabulary

# Unicode's white space. Python's also has four separators, \x1c to \x1f.
_BLANKS = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")


class AddedTokens:
    """Some vocabularies add thousands, and one pattern of them all would be slow to compile."""

    def __init__(
        self, vocabulary: Vocabulary, spellings: Mapping[int, str], single_words: Set[int] = set()
    ) -> None:
        self.ids = {spelling: token for token, spelling in spellings.items() if spelling}
        self._vocabulary = vocabulary
        self._single_words = single_words
        self._lengths = sorted(set(map(len, self.ids)), reverse=True)
        self._start = re.compile("|".join({re.escape(spelling[0]) for spelling in self.ids}))

    def split(self, text: str) -> list[str | int]:
        """The tokens that `text` spells, longest first, and the stretches of text between them."""
        parts: list[str | int] = []
        done = position = 0
        while self.ids and (match := self._start.search(text, position)):
            start = match.start()
            candidates = (text[start : start + length] for length in self._lengths)
            spelling = next(filter(self.ids.__contains__, candidates), "")
            position = start + max(len(spelling), 1)
            token = self.ids.get(spelling)
            if token is None or (token in self._single_words and _in_word(text, start, position)):
                continue
            before = text[done:start]
            if token in self._vocabulary.strips_left:
                before = before.rstrip(_BLANKS)
            parts += [before, token]
            if token in self._vocabulary.strips_right:
                while position < len(text) and text[position] in _BLANKS:
                    position += 1
            done = position
        return [part for part in [*parts, text[done:]] if part != ""]


def _in_word(text: str, start: int, end: int) -> bool:
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    return any(unicodedata.category(each).startswith(_WORD_CATEGORIES) for each in neighbours)
