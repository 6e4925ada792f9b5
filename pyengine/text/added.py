"""Finding the tokens that are matched whole, before text is cut into words."""

import re
from collections.abc import Iterable, Iterator

from pyengine.text.vocabulary import Vocabulary


class AddedTokens:
    """Matches leftmost, then longest. Gemma has thousands, too many for one regular expression."""

    def __init__(self, vocabulary: Vocabulary, ids: Iterable[int]) -> None:
        self._vocabulary = vocabulary
        self.ids = {vocabulary.tokens[token]: token for token in ids if vocabulary.tokens[token]}
        lengths: dict[str, set[int]] = {}
        for spelling in self.ids:
            lengths.setdefault(spelling[:2], {1}).add(len(spelling))
        self._lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, lengths)) or "(?!)")

    def split(self, text: str) -> Iterator[str | int]:
        """The added tokens in `text`, and the stretches of text between them."""
        done = position = 0
        while candidate := self._starts.search(text, position):
            start = candidate.start()
            token = self._longest_at(text, start)
            if token is None:
                position = start + 1
                continue
            before = text[done:start]
            if before := before.rstrip() if token in self._vocabulary.strips_left else before:
                yield before
            yield token
            done = start + len(self._vocabulary.tokens[token])
            if token in self._vocabulary.strips_right:
                while text[done : done + 1].isspace():
                    done += 1
            position = done
        if done < len(text):
            yield text[done:]

    def _longest_at(self, text: str, start: int) -> int | None:
        for length in self._lengths.get(text[start : start + 2], (1,)):
            if (token := self.ids.get(text[start : start + length])) is not None:
                return token
        return None
