"""A request that chooses its own next tokens."""

from __future__ import annotations

import math
from collections.abc import Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from pyengine.runtime.reply import FinishReason, Reply, Timings, Usage, merged
from pyengine.runtime.request import Request, Signal

if TYPE_CHECKING:
    from pyengine.native import Segment
    from pyengine.native.graph import Floats
    from pyengine.runtime.speculation import Speculator
    from pyengine.runtime.state import State
    from pyengine.runtime.transcript import Transcript
    from pyengine.sampling import Constraint, Options, Sampler


class Generation(Request):
    """Samples from each row of logits that it receives, until the reply ends."""

    def __init__(
        self,
        prompt: Sequence[int],
        options: Options,
        room: int,
        sampler: Sampler,
        transcript: Transcript,
        constraint: Constraint | None,
        speculator: Speculator | None,
    ) -> None:
        """`room` is how many tokens the context has left."""
        super().__init__(prompt, len(prompt) - 1, options["cache"])
        self.transcript = transcript
        self.progress = Signal()
        self.dropped_messages = 0
        self.called_at = self._started_at = self._first_at = self._last_at = perf_counter()
        self._options = options
        self._sampler = sampler
        self._constraint = constraint
        self._speculator = speculator
        self._most = room if options["max_tokens"] is None else min(room, options["max_tokens"])
        self._end_tokens = frozenset() if options["ignore_eos"] else transcript.end_tokens
        self._prompt_tokens = len(prompt)
        self._reply: list[int] = []
        self._cached_tokens: int | None = None
        self._chosen = self._drafted = self._accepted = 0
        self._finish_reason: FinishReason = "cancelled"
        if self._most == 0:
            self._finish("length")

    def start(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens
            self._started_at = self._first_at = self._last_at = perf_counter()

    def draft(self, rows: int) -> Sequence[int]:
        if self._speculator is None:
            return ()
        return self._speculator.draft(self.tokens, rows, self._most - len(self._reply) - 1)

    def receive(self, state: State, segment: Segment, rows: Floats) -> None:
        """Row i follows the last known token and i guesses, and counts if those were right."""
        fed, start, known = segment.tokens[-len(rows) :], self.next_wanted, self._chosen
        right = 0
        for logits, token in zip(rows, fed, strict=True):
            if self.complete or token != self.tokens[start + right]:
                break
            if start + right == self.next_wanted:  # else a grammar has forced the next token
                self._choose(logits)
            right += 1
        state.rewind(start + right)
        self._drafted += len(rows) - 1
        self._accepted += right - 1
        self._last_at = perf_counter()
        if not known:
            self._first_at = self._last_at
        self.progress.send()

    def end(self, error: BaseException | None = None) -> None:
        speculator, self._speculator = self._speculator, None
        if speculator and not error:
            speculator.finish(self.tokens)
        super().end(error)
        self.progress.send()

    @property
    def usage(self) -> Usage:
        cached, thought = self._cached_tokens or 0, self.transcript.reasoning_tokens
        return Usage(self._prompt_tokens, cached, len(self._reply), thought)

    def reply(self) -> Reply:
        """For the caller's thread, once the request has ended: parsing may run its validators."""
        whole, reason = merged(self.transcript.deltas), self._finish_reason
        if whole.tool_calls and reason == "stop":
            reason = "tool_calls"
        constraint = self._constraint if reason == "stop" else None
        return Reply(
            text=whole.text,
            tokens=self._reply,
            finish_reason=reason,
            usage=self.usage,
            timings=self._timings(),
            reasoning=whole.reasoning or None,
            tool_calls=list(whole.tool_calls),
            logprobs=None if self._options["logprobs"] is None else list(whole.logprobs),
            parsed=constraint.parse(whole.text) if constraint else None,
            dropped_messages=self.dropped_messages,
        )

    def _choose(self, logits: Floats) -> None:
        constraint = self._constraint
        mask = constraint.mask() if constraint else None
        self._add(self._sampler.sample(logits, self._reply, mask), logits)
        # Forced tokens need no logits, so the next step takes them all at once.
        if constraint and not self.complete and self._options["logprobs"] is None:
            for token in constraint.forced():
                # A banned one is left to the sampler, which says that no token remains.
                if self.complete or self._options["logit_bias"].get(token) == -math.inf:
                    break
                self._add(token, None)

    def _add(self, token: int, logits: Floats | None) -> None:
        self._chosen += 1
        if token in self._end_tokens:
            self._finish("stop")
            return
        self._reply.append(token)
        self.tokens.append(token)
        self.next_wanted += 1
        self.transcript.push(token, logits)
        if constraint := self._constraint:
            constraint.advance(token)
        if self.transcript.stopped or (constraint and constraint.finished):
            self._finish("stop")
        elif len(self._reply) == self._most:
            self._finish("length")

    def _finish(self, reason: FinishReason) -> None:
        self.transcript.finish()
        self._finish_reason = "stop" if self.transcript.stopped else reason
        self.complete = True

    def _timings(self) -> Timings:
        computed = self._prompt_tokens - self.usage.cached_tokens
        prefill, decode = self._first_at - self._started_at, self._last_at - self._first_at
        return Timings(
            first_token_seconds=self._first_at - self.called_at,
            prefill_seconds=prefill,
            decode_seconds=decode,
            prefill_tokens_per_second=computed / prefill if prefill else 0.0,
            decode_tokens_per_second=(self._chosen - 1) / decode if decode else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )
