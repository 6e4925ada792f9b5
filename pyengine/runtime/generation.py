"""A request that chooses its own next tokens."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from itertools import takewhile
from time import perf_counter
from typing import TYPE_CHECKING

from pyengine.runtime.prefixes import needs_snapshots
from pyengine.runtime.reply import FinishReason, Reply, Timings, Usage, merged
from pyengine.runtime.request import Request, Signal
from pyengine.runtime.runner import MOST_LOGIT_ROWS
from pyengine.runtime.speculation import MOST_DRAFTED
from pyengine.sampling.chooser import Chooser

if TYPE_CHECKING:
    from pyengine.native import Segment
    from pyengine.native.graph import Floats
    from pyengine.runtime.speculation import Speculator
    from pyengine.runtime.state import State
    from pyengine.runtime.transcript import Transcript
    from pyengine.sampling import Options, Sampler
    from pyengine.sampling.constraint import Constraint
    from pyengine.sampling.logprobs import Choice


class Generation(Request):
    """Chooses from each row of logits that it receives, until the reply ends.

    Its `tokens` are the prompt, the reply, and any that a constrained reply has on trial.
    """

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
        """`room` is how many tokens the context and the memory have left."""
        super().__init__(prompt, len(prompt) - 1, options["cache"])
        self.cache_scope = options["cache_scope"]
        self.transcript = transcript
        self.progress = Signal()
        self.dropped_messages = 0
        self.called_at = self._started_at = self._first_at = self._last_at = perf_counter()
        self._most = room if options["max_tokens"] is None else min(room, options["max_tokens"])
        self._has_logprobs = options["logprobs"] is not None
        logprob = transcript.logprob if self._has_logprobs else None
        self._chooser = Chooser(sampler, constraint, self._most, logprob)
        self._grammar = constraint.grammar if constraint else None
        self._speculator = speculator
        self._end_tokens = frozenset() if options["ignore_eos"] else transcript.end_tokens
        self._prompt_tokens = len(prompt)
        self._reply = self._chooser.reply
        self._cached_tokens: int | None = None
        self._chosen = self._drafted = self._accepted = 0
        self._is_guessing = False  # the present step's extra tokens are the speculator's
        self._finish_reason: FinishReason = "cancelled"
        if self._most == 0:
            self._finish("length")

    def start(self, cached_tokens: int) -> None:
        if self._cached_tokens is None:
            self._cached_tokens = cached_tokens
            self._started_at = self._first_at = self._last_at = perf_counter()

    def draft(self, rows: int) -> Sequence[int]:
        room = self._prompt_tokens + self._most - len(self.tokens) - 1
        forced = self._chooser.forced_on_trial()
        self._is_guessing = not forced
        if forced:
            return forced[: min(room, MOST_DRAFTED, MOST_LOGIT_ROWS - rows)]
        return self._speculator.draft(self.tokens, rows, room) if self._speculator else ()

    def receive(self, state: State, segment: Segment, rows: Floats) -> None:
        """Row i follows the last known token and i guesses, and counts if those were right."""
        is_first = self.next_wanted < self._prompt_tokens
        start = length = self.next_wanted  # of the tokens whose state is right
        unchanged = None
        opens_trial = False
        for logits, token in zip(rows, segment.tokens[-len(rows) :], strict=True):
            if self.complete or length == len(self.tokens) or token != self.tokens[length]:
                break
            length += 1
            if length < len(self.tokens):  # a grammar has forced the next token
                continue
            was_on_trial = self._chooser.is_on_trial
            unchanged = self._choose(logits)
            opens_trial = self._chooser.is_on_trial and not was_on_trial
            if unchanged < length or (opens_trial and needs_snapshots(state.layout)):
                break
        state.rewind(length)
        if unchanged is not None and unchanged < length:
            self._go_back(state, unchanged)
        if opens_trial:
            state.bookmark()
        elif not self._chooser.is_on_trial:
            state.drop_bookmark()
        if self._is_guessing:
            self._drafted += len(rows) - 1
            self._accepted += length - start - 1
        self._last_at = perf_counter()
        if is_first:
            self._first_at = self._last_at
        self.progress.send()

    def end(self, error: BaseException | None = None) -> None:
        speculator, self._speculator = self._speculator, None
        if speculator and not error:
            speculator.finish(self.tokens)
        self._chooser.close()
        super().end(error)
        self.progress.send()

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self._cached_tokens or 0,
            completion_tokens=len(self._reply),
            reasoning_tokens=self.transcript.reasoning_tokens,
        )

    def reply(self) -> Reply:
        """For the caller's thread, once the request has ended: parsing may run its validators."""
        whole = merged(self.transcript.deltas)
        reason = self._finish_reason
        if whole.tool_calls and reason == "stop":
            reason = "tool_calls"
        return Reply(
            text=whole.text,
            tokens=self._reply,
            finish_reason=reason,
            usage=self.usage,
            timings=self._timings(),
            reasoning=whole.reasoning or None,
            tool_calls=list(whole.tool_calls),
            logprobs=list(whole.logprobs) if self._has_logprobs else None,
            parsed=self._grammar.parse(whole.text) if self._grammar and reason == "stop" else None,
            dropped_messages=self.dropped_messages,
        )

    def _choose(self, logits: Floats) -> int:
        """Bring `tokens` up to date with a row. Returns how many of them can keep their state."""
        known = len(self._reply)
        settled = self._prompt_tokens + known
        before = self.tokens[settled:]
        self._add(self._chooser.choose(logits))
        if not self.complete:  # forced tokens need no logits, so the next step takes them at once
            self._add(self._chooser.forced())
        self.tokens[settled:] = after = self._reply[known:] + self._chooser.held
        self.next_wanted = len(self.tokens) - 1
        if not before:
            return settled
        unchanged = settled + sum(takewhile(bool, map(operator.eq, before, after)))
        return unchanged if self.complete else min(unchanged, self.next_wanted)

    def _go_back(self, state: State, length: int) -> None:
        state.truncate(length)
        if self._speculator:
            self._speculator.rewind(length)

    def _add(self, choices: list[Choice]) -> None:
        for token, logprob in choices:
            self._chosen += 1
            if token in self._end_tokens:
                self._finish("stop")
                return
            self._chooser.add(token)
            self.transcript.push(token, logprob)
            if self.transcript.stopped or self._chooser.finished:
                self._finish("stop")
                return
            if len(self._reply) == self._most:
                self._finish("length")
                return

    def _finish(self, reason: FinishReason) -> None:
        self.transcript.finish(self._grammar.check_call if self._grammar else None)
        self._finish_reason = "stop" if self.transcript.stopped else reason
        self.complete = True

    def _timings(self) -> Timings:
        computed = self._prompt_tokens - self.usage.cached_tokens
        prefill = self._first_at - self._started_at
        decode = self._last_at - self._first_at
        return Timings(
            first_token_seconds=self._first_at - self.called_at,
            prefill_seconds=prefill,
            decode_seconds=decode,
            prefill_tokens_per_second=computed / prefill if prefill else 0.0,
            decode_tokens_per_second=(self._chosen - 1) / decode if decode else 0.0,
            drafted_tokens=self._drafted,
            accepted_tokens=self._accepted,
        )
