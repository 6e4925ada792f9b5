"""Finding the tokens that are matched whole, before text is cut into words."""

import re
import unicodedata
from collections.abc import Container, Mapping

from pyengine.text.vocabulary import Vocabulary

# Unicode's white space. Python's also has four separators, \x1c to \x1f.
_BLANKS = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")


class AddedTokens:
    """Matches leftmost, then longest. Gemma has thousands, too many for one regular expression."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        spellings: Mapping[int, str],
        single_words: Container[int] = (),
    ) -> None:
        self._vocabulary, self._single_words = vocabulary, single_words
        self.ids = {spelling: token for token, spelling in spellings.items() if spelling}
        lengths: dict[str, set[int]] = {}
        for spelling in self.ids:
            lengths.setdefault(spelling[:2], {1}).add(len(spelling))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, lengths)))

    def split(self, text: str) -> list[str | int]:
        """The added tokens in `text`, and the stretches of text between them."""
        if not self.ids:
            return [text] if text else []
        parts: list[str | int] = []
        done = position = 0
        while candidate := self._starts.search(text, position):
            start = candidate.start()
            spelling = self._longest_at(text, start)
            if spelling is None:
                position = start + 1
                continue
            token, position = self.ids[spelling], start + len(spelling)
            if token in self._single_words and _within_word(text, start, position):
                continue
            stripped = _BLANKS if token in self._vocabulary.strips_left else ""
            if before := text[done:start].rstrip(stripped):
                parts.append(before)
            parts.append(token)
            if token in self._vocabulary.strips_right:
                while position < len(text) and text[position] in _BLANKS:
                    position += 1
            done = position
        if done < len(text):
            parts.append(text[done:])
        return parts

    def _longest_at(self, text: str, start: int) -> str | None:
        for length in self._lengths.get(text[start : start + 2], (1,)):
            if (spelling := text[start : start + length]) in self.ids:
                return spelling
        return None


def _within_word(text: str, start: int, end: int) -> bool:
    neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
    return any(unicodedata.category(each).startswith(_WORD_CATEGORIES) for each in neighbours)
