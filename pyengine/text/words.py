"""Turning one word into tokens.

The `tokenizers` package can do this too, but it first indexes every merge, and a SentencePiece
vocabulary must have its merges derived for it. That costs more than all the rest of start-up.
Looking pairs up as they occur needs only the tokens' ids and the merges' ranks.
"""

import logging
import re
from collections.abc import Iterable
from functools import cached_property
from itertools import compress, count
from typing import Any

from pyengine.text.merging import Merger
from pyengine.text.splitting import BYTE_LETTERS, SPACE
from pyengine.text.vocabulary import Kind, Vocabulary

logger = logging.getLogger(__name__)

_CACHED_WORDS = 16384
_LONG_WORD = 128
_IS_TEXT = bytes(kind in (Kind.NORMAL, Kind.USER_DEFINED) for kind in range(256))


class WordEncoder:
    """Encodes words as ordinary tokens: no word becomes a control token, however it is spelled."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokens = vocabulary.tokens
        self.ids = dict(compress(zip(tokens, count()), vocabulary.kinds.translate(_IS_TEXT)))
        self._merger = Merger(self.ids, vocabulary.merges, vocabulary.scores)
        self._bytes = [-1] * 256
        for token in vocabulary.ids_of(Kind.BYTE):
            self._bytes[int(tokens[token][1:-1], 16)] = token
        self._cache: dict[str, tuple[int, ...]] = {}

    def exclude(self, tokens: Iterable[int]) -> None:
        """Never produce these: they are control tokens, whatever their file calls them."""
        for token in tokens:
            self.ids.pop(self._vocabulary.tokens[token], None)

    def encode(self, words: Iterable[str]) -> list[int]:
        """The tokens of the words that `Splitting.cut` gives."""
        tokens: list[int] = []
        for word in words:
            tokens += self._cache.get(word) or self._encode_new(word)
        return tokens

    def _encode_new(self, word: str) -> list[int]:
        vocabulary, long = self._vocabulary, len(word) > _LONG_WORD
        by_seams = long and not (vocabulary.whole_words or vocabulary.splitting.byte_level)
        if by_seams and len(pieces := self._seams.split(word)) > 1:
            return self.encode(pieces)
        tokens = self._look_up(self._cut(vocabulary.splitting.spelled(word)))
        if len(self._cache) >= _CACHED_WORDS:
            self._cache.clear()
        if not long:
            self._cache[word] = tuple(tokens)
        return tokens

    @cached_property
    def _seams(self) -> re.Pattern[str]:
        """The spaces that no token reaches across. SentencePiece's words are whole texts."""
        bridged = set(re.findall(f"([^{SPACE}\n]){SPACE}", "\n".join(self.ids)))
        return re.compile(f"(?<=[^{SPACE}\n{re.escape(''.join(bridged))}])(?={SPACE})")

    def _cut(self, word: str) -> list[str]:
        vocabulary = self._vocabulary
        if vocabulary.unigram:
            return [piece.value for piece in self._unigram.tokenize(word)]
        line_breaks = vocabulary.whole_line_breaks and word.startswith("\n")
        if (vocabulary.whole_words or line_breaks) and word in self.ids:
            return [word]
        if vocabulary.splitting.byte_level and not self._letters.issuperset(word):
            word = self._without_missing_bytes(word)
        return self._merger.parts(word)

    @cached_property
    def _unigram(self) -> Any:
        from tokenizers.models import Unigram

        scores = self._vocabulary.scores or ()
        pieces = [(piece, float(scores[token])) for piece, token in self.ids.items()]
        return Unigram([("", 0.0), *pieces], 0, False)

    @cached_property
    def _letters(self) -> frozenset[str]:
        return frozenset(filter(self.ids.__contains__, BYTE_LETTERS))

    def _without_missing_bytes(self, word: str) -> str:
        """A few byte-level vocabularies lack rare bytes, which transformers leaves out too."""
        kept = "".join(filter(self.ids.__contains__, word))
        if kept != word:
            logger.warning("the vocabulary lacks a byte of the word %r; it is left out", word[:40])
        return kept

    def _look_up(self, parts: list[str]) -> list[int]:
        try:
            return list(map(self.ids.__getitem__, parts))
        except KeyError:
            return self._with_fallbacks(parts)

    def _with_fallbacks(self, parts: list[str]) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if (token := self.ids.get(part)) is not None:
                tokens.append(token)
                continue
            spelled = [self._bytes[byte] for byte in part.encode()]
            unknown = self._vocabulary.roles.get("unk")
            if -1 not in spelled:
                tokens += spelled
            elif unknown is None:
                raise ValueError(f"the vocabulary has no token for {part!r}")
            elif tokens[-1:] != [unknown] or not self._vocabulary.fuses_unknown:
                tokens.append(unknown)
        return tokens
