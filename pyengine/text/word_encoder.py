"""Turning one word into tokens.

The `tokenizers` package can do this too, but it first indexes every merge, and a SentencePiece
vocabulary must have its merges derived for it. That costs more than all the rest of start-up.
Looking pairs up as they occur needs only the tokens' ids and the merges' ranks.
"""

import logging
import re
from collections.abc import Iterable
from functools import cached_property, partial
from typing import Any

from pyengine.text.merging import Index, Merger
from pyengine.text.splitting import BYTE_LETTERS, SPACE
from pyengine.text.vocabulary import SILENT, Kind, Vocabulary

logger = logging.getLogger(__name__)

_CACHED_WORDS = 16384
_LONG_WORD = 128
_IS_TEXT = bytes(kind in (Kind.NORMAL, Kind.USER_DEFINED) for kind in range(256))


class WordEncoder:
    """Encodes words as ordinary tokens: no word becomes a control token, however it is spelled."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.ids = Index(vocabulary.tokens, vocabulary.kinds.translate(_IS_TEXT))
        byte_tokens: list[int | None] = [None] * 256
        for token in vocabulary.ids_of(Kind.BYTE):
            byte_tokens[int(vocabulary.tokens[token][1:-1], 16)] = token
        add_unknown = partial(_add_unknown, vocabulary)
        self._merger = Merger(
            self.ids, vocabulary.merges, vocabulary.scores, byte_tokens, add_unknown
        )
        # BERT's words never span a space, so only what the cache lacks needs cutting further.
        bert = vocabulary.splitting.pre_tokenizer == {"type": "BertPreTokenizer"}
        self._cuts_late = bert and vocabulary.wordpiece
        self._cache: dict[str, tuple[int, ...]] = {}

    def exclude(self, tokens: Iterable[int]) -> None:
        """Never produce these: they are control tokens, whatever their file calls them."""
        for token in tokens:
            self.ids.discard(self._vocabulary.tokens[token])

    def encode_text(self, text: str, *, first: bool) -> list[int]:
        """The tokens of normalized text. `first`: no token precedes it."""
        if self._cuts_late:
            return self.encode(filter(None, text.split(" ")))
        return self.encode(self._vocabulary.splitting.cut(text, first=first))

    def encode(self, words: Iterable[str]) -> list[int]:
        tokens: list[int] = []
        for word in words:
            tokens += self._cache.get(word) or self._encode_new(word)
        return tokens

    def _encode_new(self, word: str) -> list[int]:
        vocabulary = self._vocabulary
        long = len(word) > _LONG_WORD
        whole = vocabulary.whole_words or vocabulary.wordpiece or vocabulary.splitting.byte_level
        if long and not whole and len(pieces := self._seams.split(word)) > 1:
            return self.encode(pieces)
        tokens = self._tokens(word)
        if len(self._cache) >= _CACHED_WORDS:
            self._cache.clear()
        if not long:
            self._cache[word] = tuple(tokens)
        return tokens

    @cached_property
    def _seams(self) -> re.Pattern[str]:
        """The spaces that no token reaches across. SentencePiece's words are whole texts."""
        spellings = "\n".join(self._vocabulary.tokens)
        # A pattern that starts with a plain character is searched for many times faster.
        bridged = set(re.findall(f"{SPACE}(?<=([^{SPACE}\n]){SPACE})", spellings))
        return re.compile(f"(?<=[^{SPACE}\n{re.escape(''.join(bridged))}])(?={SPACE})")

    def _tokens(self, word: str) -> list[int]:
        vocabulary = self._vocabulary
        if vocabulary.wordpiece:
            parts = vocabulary.splitting.cut(word) if self._cuts_late else [word]
            return [piece.id for part in parts for piece in self._wordpiece.tokenize(part)]
        if vocabulary.unigram:
            return self._unigram_tokens(word)
        whole = vocabulary.whole_words or (vocabulary.whole_line_breaks and word.startswith("\n"))
        if whole and (token := self.ids.get(word)) is not None:
            return [token]
        if self._missing_letters and not self._missing_letters.isdisjoint(word):
            word = self._without_missing_bytes(word)
        return self._merger.tokens(word)

    def _unigram_tokens(self, word: str) -> list[int]:
        tokens: list[int] = []
        for piece in self._unigram.tokenize(word):
            if (token := self.ids.get(piece.value)) is None:
                self._merger.add_missing(tokens, piece.value)
            else:
                tokens.append(token)
        return tokens

    @cached_property
    def _wordpiece(self) -> Any:
        from tokenizers.models import WordPiece

        vocabulary = self._vocabulary
        ids = {spelling: token for token, spelling in enumerate(vocabulary.tokens)}
        for token in vocabulary.ids_of(*SILENT):
            ids.pop(vocabulary.tokens[token], None)
        return WordPiece(ids | {"": vocabulary.roles["unk"]}, unk_token="")

    @cached_property
    def _unigram(self) -> Any:
        from tokenizers.models import Unigram

        scores = self._vocabulary.scores or ()
        ids = {piece: self.ids.get(piece) for piece in self._vocabulary.tokens}
        pieces = [(piece, float(scores[id_])) for piece, id_ in ids.items() if id_ is not None]
        return Unigram([("", 0.0), *pieces], 0, False)

    @cached_property
    def _missing_letters(self) -> frozenset[str]:
        letters = BYTE_LETTERS if self._vocabulary.splitting.byte_level else ""
        return frozenset(letter for letter in letters if letter not in self.ids)

    def _without_missing_bytes(self, word: str) -> str:
        """A few byte-level vocabularies lack rare bytes, which transformers leaves out too."""
        logger.warning("the vocabulary lacks a byte of the word %r; it is left out", word[:40])
        return "".join(filter(self.ids.__contains__, word))


def _add_unknown(vocabulary: Vocabulary, tokens: list[int], part: str) -> None:
    unknown = vocabulary.roles.get("unk")
    if unknown is None:
        raise ValueError(f"the vocabulary has no token for {part!r}")
    if tokens[-1:] != [unknown] or not vocabulary.fuses_unknown:
        tokens.append(unknown)
