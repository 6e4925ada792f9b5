"""From a reply's tokens to its text, reasoning and tool calls, as they come."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pyengine.native.graph import Floats
from pyengine.runtime.reply import Delta
from pyengine.sampling import Logprob, Options, token_logprob
from pyengine.text import Prompt, ReplyText, Tokenizer

if TYPE_CHECKING:
    from pyengine.text.tools import ToolUse


class Transcript:
    """`deltas` only grows, so other threads may read it meanwhile."""

    def __init__(
        self, tokenizer: Tokenizer, options: Options, chat: tuple[Prompt, ToolUse] | None
    ) -> None:
        prompt, tools = chat or (None, None)
        self.deltas: list[Delta] = []
        self.reasoning_tokens = 0
        self.end_tokens = tokenizer.end_tokens
        self._tokenizer = tokenizer
        self._alternatives = options["logprobs"]
        markers: Sequence[str] = tools.markers if tools else ()
        self._text = ReplyText(tokenizer, prompt, stop=options["stop"], keep=markers)
        self._silent = self.end_tokens - self._text.awaited  # these come only with ignore_eos
        self._parser = tools.parser() if tools else None
        self._calls_told = 0

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def push(self, token: int, logits: Floats | None) -> None:
        """`logits` are those that the token was chosen from, and may be None without logprobs."""
        reasoning, text = ("", "") if token in self._silent else self._text.push(token)
        self.reasoning_tokens += self._text.thinking
        if self._parser and text:
            text = self._parser.push(text)
        logprobs: tuple[Logprob, ...] = ()
        if self._alternatives is not None and logits is not None:
            logprobs = (token_logprob(logits, token, self._alternatives, self._token_bytes),)
        self._tell(text, reasoning, logprobs)

    def finish(self) -> None:
        """Release what was held back."""
        reasoning, text = self._text.finish()
        if self._parser:
            text = self._parser.push(text) + self._parser.finish()
        self._tell(text, reasoning)

    def _tell(self, text: str, reasoning: str, logprobs: tuple[Logprob, ...] = ()) -> None:
        calls = tuple(self._parser.calls[self._calls_told :]) if self._parser else ()
        self._calls_told += len(calls)
        if text or reasoning or calls or logprobs:
            self.deltas.append(Delta(text, reasoning, calls, logprobs))

    def _token_bytes(self, token: int) -> bytes:
        """A model may have more rows of logits than its tokenizer has tokens."""
        return self._tokenizer.token_bytes(token) if token < self._tokenizer.size else b""
