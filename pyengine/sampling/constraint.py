"""Keeping a reply within a grammar, token by token, through llguidance."""

from __future__ import annotations

import math
from copy import copy
from typing import NamedTuple, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from pyengine.errors import Error
from pyengine.native.graph import Floats
from pyengine.sampling.continuation import encode_continuation
from pyengine.sampling.lark import refusal
from pyengine.sampling.logprobs import likeliest
from pyengine.sampling.reply_grammar import ReplyGrammar
from pyengine.sampling.values import Endings, Place, read
from pyengine.text.tokenizer import Tokenizer

# What to add to eight logits, for each byte of llguidance's bit mask.
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_PENALTIES = np.where(_BITS, np.float32(0), np.float32(-np.inf))
_WISHES = 8  # how many of the model's likeliest tokens are asked whether they end a value
# The defaults are too low for a password's pattern: four look-aheads and a length.
_LIMITS = LLParserLimits(
    verbose_errors=False, step_lexer_fuel=2_000_000, initial_lexer_fuel=5_000_000
)


class Mask(NamedTuple):
    biases: Floats  # to add to the logits: -inf where a token may not come next
    allowed: int  # how many tokens may


class Constraint:
    """The state of one reply within its grammar."""

    def __init__(self, grammar: ReplyGrammar, index: TokenIndex) -> None:
        self.grammar = grammar
        self.end_tokens = index.end_tokens
        self.place = Place.WHOLE if grammar.one_value else Place.BETWEEN
        self._index = index
        self._matcher = LLMatcher(index.trie, grammar.text, log_level=0, limits=_LIMITS)
        if self._matcher.is_error():
            raise refusal(self._matcher.get_error())

    def mask(self) -> Floats:
        """What to add to the logits: 0 where a token may come next, and -inf elsewhere."""
        return self._mask().biases

    def mask_for(self, logits: Floats) -> Mask:
        """The mask, with the probability of each invalid ending given to the valid one like it."""
        mask = self._mask()
        biases = mask.biases
        for wish in likeliest(logits, min(_WISHES, len(logits))).tolist():
            if biases.item(wish) > -math.inf:
                continue
            if alike := self._index.endings.alike(wish, self.place):
                _credit(biases, logits, logits.item(wish), np.array(alike))
        return mask

    def advance(self, token: int) -> None:
        """Take in a token of the reply. It must be allowed, and not an end token."""
        self._matcher.consume_token(token)
        self._check()
        self.place = read(self.place, self.spelling(token)).place
        if self.spelling(token) == self.grammar.call_opener.encode():
            self.place = Place.BETWEEN  # whatever quote the prose before it left open

    def ends_value(self, token: int) -> bool:
        """Whether the value under way is over once `token` has come."""
        return token in self.end_tokens or read(self.place, self.spelling(token)).ended

    def spelling(self, token: int) -> bytes:
        return self._index.spellings[token]

    def forced(self) -> list[int]:
        """The tokens that must come next. `mask` would allow only them, one after another."""
        return self._matcher.compute_ff_tokens()

    @property
    def may_end(self) -> bool:
        return self._matcher.is_accepting()

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def copy(self) -> Self:
        twin = copy(self)
        twin._matcher = self._matcher.deep_copy()
        return twin

    def _mask(self) -> Mask:
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        biases = _PENALTIES.take(bits, axis=0).reshape(-1)
        size = len(self._index.spellings) - 1  # the last is llguidance's own end token
        biases[self.end_tokens] = biases[size]
        return Mask(biases[:size], int(np.bitwise_count(bits).sum()))

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise Error(f"the reply cannot go on within its schema; simplify it ({cause:.200})")


def _credit(biases: Floats, logits: Floats, logit: float, candidates: NDArray[np.intp]) -> None:
    """Add the probability of `logit` to the likeliest of the candidates that the mask allows."""
    scores = logits[candidates] + biases[candidates]
    best = scores.argmax()
    if scores[best] > -math.inf:
        biases[candidates[best]] += np.logaddexp(scores[best], logit) - scores[best]


class TokenIndex:
    """What is worked out once from a vocabulary.

    Models have any number of end tokens, so llguidance gets one of its own, after the last.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        known = range(min(size, tokenizer.size))
        self.spellings = [tokenizer.token_bytes(token) for token in known]
        self.spellings += [b"<|padding|>"] * (size + 1 - len(known))
        self.end_tokens = sorted(token for token in tokenizer.end_tokens if token < size)
        self.endings = Endings(self.spellings[:size], self.end_tokens)
        structural = {*tokenizer.controls.ids.values(), *tokenizer.end_tokens}
        special = [t for t in known if t in structural or tokenizer.is_control(t)]

        class Vocabulary:
            """A tokenizer as llguidance reads one."""

            tokens = self.spellings
            special_token_ids = (*special, *range(len(known), size + 1))
            eos_token_id = size
            bos_token_id = None

            def __call__(self, text: bytes) -> list[int]:
                return encode_continuation(tokenizer, text.decode())

        self.trie = LLTokenizer(TokenizerWrapper(Vocabulary()))
