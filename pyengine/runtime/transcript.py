"""From a reply's tokens to its text, reasoning and tool calls, as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from pyengine.native.graph import Floats
from pyengine.runtime.reply import Delta
from pyengine.sampling import Logprob, Options, token_logprob
from pyengine.text import Prompt, ReplyText, Tokenizer

if TYPE_CHECKING:
    from pyengine.text.tools import ToolCall, ToolUse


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

    @property
    def stopped(self) -> bool:
        return self._text.stopped

    def logprob(self, logits: Floats, token: int) -> Logprob:
        return token_logprob(logits, token, self._alternatives or 0, self._token_bytes)

    def push(self, token: int, logprob: Logprob | None) -> None:
        reasoning, text = ("", "") if token in self._silent else self._text.push(token)
        self.reasoning_tokens += self._text.thinking
        if self._parser and text:
            text = self._parser.push(text)
        self._tell(Delta(text, reasoning, logprobs=(logprob,) if logprob else ()))

    def finish(self, check_call: Callable[[ToolCall], None] | None) -> None:
        """Release what was held back. No call is told unless all pass their check."""
        reasoning, text = self._text.finish()
        calls: tuple[ToolCall, ...] = ()
        if self._parser:
            text = self._parser.push(text) + self._parser.finish()
            calls = tuple(self._parser.calls)
        if check_call:
            for call in calls:
                check_call(call)
        self._tell(Delta(text, reasoning, calls))

    def _tell(self, delta: Delta) -> None:
        if any(delta):
            self.deltas.append(delta)

    def _token_bytes(self, token: int) -> bytes:
        """A model may have more rows of logits than its tokenizer has tokens."""
        return self._tokenizer.token_bytes(token) if token < self._tokenizer.size else b""
