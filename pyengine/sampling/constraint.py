"""Keeping a reply within a grammar, token by token, through llguidance."""

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pyengine.errors import Error
from pyengine.native.graph import Floats
from pyengine.sampling.continuation import encode_continuation
from pyengine.text.prompt import Reasoning
from pyengine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from pyengine.text.tools import ToolUse

# What to add to eight logits, for each byte of llguidance's bit mask.
_BITS = np.arange(256)[:, None] >> np.arange(8) & 1
_PENALTIES = np.where(_BITS, np.float32(0), np.float32(-np.inf))


class Constraint:
    """The state of one reply within its grammar."""

    def __init__(
        self, matcher: "LLMatcher", ends: list[int], size: int, parse: Callable[[str], Any]
    ) -> None:
        self._matcher, self._ends, self._size = matcher, np.array(ends, np.intp), size
        self.parse = parse  # the value of a finished reply's text; None without a schema

    def mask(self) -> Floats:
        """What to add to the logits: 0 where a token may come next, and -inf elsewhere."""
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._check()
        mask = _PENALTIES.take(bits, axis=0).reshape(-1)
        mask[self._ends] = mask[self._size]
        return mask[: self._size]

    def advance(self, token: int) -> None:
        """Take in a token of the reply. It must be allowed, and not an end token."""
        self._matcher.consume_token(token)
        self._check()

    def forced(self) -> list[int]:
        """The tokens that must come next. `mask` would allow only them, one after another."""
        return self._matcher.compute_ff_tokens()

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow."""
        return self._matcher.is_stopped()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise Error(f"the reply cannot go on within its schema; simplify it ({cause:.200})")


class Grammars:
    """Makes the constraints of one model. It costs nothing until the first is asked for."""

    def __init__(self, tokenizer: Tokenizer, vocabulary_size: int) -> None:
        self._tokenizer, self._size = tokenizer, vocabulary_size
        self._ends = [token for token in tokenizer.end_tokens if token < vocabulary_size]
        self._trie: LLTokenizer | None = None

    def constraint(
        self, schema: Any, tools: "ToolUse | None" = None, reasoning: Reasoning | None = None
    ) -> Constraint | None:
        """None if the reply is free. Raises ValueError for what cannot be enforced."""
        if tools is not None and not tools.tools:
            tools = None
        if schema is None and tools is None:
            return None
        from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

        from pyengine.sampling.lark import Rules, refusal
        from pyengine.sampling.reply_grammar import reply_rule
        from pyengine.sampling.schemas import form_of

        form = None if schema is None else form_of(schema)
        rules = Rules(self._tokenizer)
        start = reply_rule(rules, form is not None, tools, reasoning)
        grammars = [{"lark_grammar": rules.lark(start)}]
        if form is not None:
            grammars.append({"name": "answer", "lark_grammar": form.lark})
        if self._trie is None:
            self._trie = LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._size)))
        limits = LLParserLimits(verbose_errors=False)
        grammar = json.dumps({"grammars": grammars})
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=limits)
        if matcher.is_error():
            raise refusal(matcher.get_error())
        return Constraint(matcher, self._ends, self._size, form.parse if form else lambda _: None)


class _Vocabulary:
    """A tokenizer as llguidance reads one.

    Models have any number of end tokens, so llguidance gets one of its own, after the last.
    """

    def __init__(self, tokenizer: Tokenizer, size: int) -> None:
        self._tokenizer = tokenizer
        known = range(min(size, tokenizer.size))
        self.tokens = [tokenizer.token_bytes(token) for token in known]
        self.tokens += [b"<|padding|>"] * (size + 1 - len(known))
        structural = {*tokenizer.controls.ids.values(), *tokenizer.end_tokens}
        self.special_token_ids = [t for t in known if t in structural or tokenizer.is_control(t)]
        self.special_token_ids += range(len(known), size + 1)
        self.eos_token_id, self.bos_token_id = size, None

    def __call__(self, text: bytes) -> list[int]:
        return encode_continuation(self._tokenizer, text.decode())
