"""Turning one word into tokens.

The `tokenizers` package can do this too, but it first indexes every merge, and a SentencePiece
vocabulary must have its merges derived for it. That costs more than all the rest of start-up.
Looking pairs up as they occur needs only the tokens' ids and the merges' ranks.
"""

import logging
import re
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from heapq import heapify, heappop, heappush
from itertools import compress, count
from typing import Any

import numpy as np

from pyengine.text.splitting import SPACE
from pyengine.text.vocabulary import Kind, Vocabulary

logger = logging.getLogger(__name__)

_CACHED_WORDS = 16384
_LONG_WORD = 128
_IS_TEXT = bytes(kind in (Kind.NORMAL, Kind.USER_DEFINED) for kind in range(256))


def join_pairs(word: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Byte-pair encoding: join the neighbours of lowest rank, leftmost first, while any has one."""
    parts = [*word, ""]  # each part is kept at the index of its first character
    previous = list(range(-1, len(word)))
    queue = [
        (order, start, start + 2)
        for start in range(len(word) - 1)
        if (order := rank(word[start], word[start + 1])) is not None
    ]
    heapify(queue)
    while queue:
        _, start, end = heappop(queue)
        middle = start + len(parts[start])
        if not start < middle < end or middle + len(parts[middle]) != end:
            continue  # one of the two has been joined to something else since
        parts[start], parts[middle], previous[end] = word[start:end], "", start
        for left, right in (previous[start], start), (start, end):
            if left >= 0 and parts[right]:
                order = rank(parts[left], parts[right])
                if order is not None:
                    heappush(queue, (order, left, right + len(parts[right])))
    return [part for part in parts if part]


class _Ranks:
    """The position of each merge, found by its 64-bit hash: a tenth of a dictionary's memory."""

    def __init__(self, merges: Sequence[str]) -> None:
        hashes = np.fromiter(map(hash, merges), np.int64, len(merges))
        order = np.argsort(hashes)
        self._hashes, self._ranks = hashes[order].data, order.astype(np.int32).data

    def get(self, merge: str) -> int | None:
        wanted = hash(merge)
        at = bisect_left(self._hashes, wanted)
        return self._ranks[at] if at < len(self._hashes) and self._hashes[at] == wanted else None


class WordEncoder:
    """Encodes words as ordinary tokens: no word becomes a control token, however it is spelled."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        tokens = vocabulary.tokens
        self.ids = dict(compress(zip(tokens, count()), vocabulary.kinds.translate(_IS_TEXT)))
        self._merges = _Ranks(vocabulary.merges or ())
        self._bytes = {tokens[token]: token for token in vocabulary.ids_of(Kind.BYTE)}
        self._cache: dict[str, list[int]] = {}

    def exclude(self, tokens: Iterable[int]) -> None:
        """Never produce these: they are control tokens, whatever their file calls them."""
        for token in tokens:
            self.ids.pop(self._vocabulary.tokens[token], None)

    def encode(self, word: str) -> list[int]:
        if len(word) > _LONG_WORD:
            pieces = [word] if self._vocabulary.whole_words else self._seams.split(word)
            return [token for piece in pieces for token in self._encode_cached(piece)]
        return self._encode_cached(word)

    def _encode_cached(self, word: str) -> list[int]:
        tokens = self._cache.get(word)
        if tokens is None:
            tokens = self._look_up(self._cut(word))
            if len(self._cache) >= _CACHED_WORDS:
                self._cache.clear()
            if len(word) <= _LONG_WORD:
                self._cache[word] = tokens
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
        if vocabulary.splitting.byte_level:
            word = self._without_missing_bytes(word)
        return join_pairs(word, self._rank)

    def _rank(self, left: str, right: str) -> float | None:
        token = self.ids.get(left + right)
        if token is None:
            return None
        if self._vocabulary.merges is not None:
            return self._merges.get(f"{left} {right}")
        scores = self._vocabulary.scores
        return token if scores is None else -scores[token]

    @cached_property
    def _unigram(self) -> Any:
        from tokenizers.models import Unigram

        scores = self._vocabulary.scores or ()
        pieces = [(piece, float(scores[token])) for piece, token in self.ids.items()]
        return Unigram([("", 0.0), *pieces], 0, False)

    def _without_missing_bytes(self, word: str) -> str:
        """A few byte-level vocabularies lack rare bytes, which transformers leaves out too."""
        kept = "".join(filter(self.ids.__contains__, word))
        if kept != word:
            logger.warning("the vocabulary lacks a byte of the word %r; it is left out", word[:40])
        return kept

    def _look_up(self, parts: list[str]) -> list[int]:
        tokens: list[int] = []
        for part in parts:
            if part in self.ids:
                tokens.append(self.ids[part])
                continue
            spelled = [self._bytes.get(f"<0x{byte:02X}>", -1) for byte in part.encode()]
            unknown = self._vocabulary.roles.get("unk")
            if -1 not in spelled:
                tokens += spelled
            elif unknown is None:
                raise ValueError(f"the vocabulary has no token for {part!r}")
            elif tokens[-1:] != [unknown]:
                tokens.append(unknown)
        return tokens
