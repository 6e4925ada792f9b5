"""Choosing the tokens of one reply, from one row of logits after another."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import takewhile
from typing import TYPE_CHECKING

from pyengine.native.graph import Floats
from pyengine.sampling.logprobs import Choice, Logprob
from pyengine.sampling.sampler import Sampler

if TYPE_CHECKING:
    from pyengine.sampling.constraint import Constraint, Mask
    from pyengine.sampling.trials import Trial


class Chooser:
    """Each row of logits follows `reply` and then `held`.

    `reply` only grows. `held` is on trial, and the next row may replace all of it.
    """

    def __init__(
        self,
        sampler: Sampler,
        constraint: Constraint | None,
        most: int,
        logprob: Callable[[Floats, int], Logprob] | None,
    ) -> None:
        """`most` is the length of the longest reply. `logprob` is None unless they are wanted."""
        self.reply: list[int] = []
        self._sampler = sampler
        self._constraint = constraint
        self._most = most
        self._logprob = logprob
        self._trial: Trial | None = None

    @property
    def is_on_trial(self) -> bool:
        return self._trial is not None

    @property
    def held(self) -> list[int]:
        return [choice.token for choice in self._trial.held] if self._trial else []

    @property
    def finished(self) -> bool:
        """Whether nothing but an end token can follow the reply."""
        return self._constraint is not None and self._constraint.finished

    def choose(self, logits: Floats) -> list[Choice]:
        """The tokens that are now settled, if any. Pass each to `add`."""
        if self._constraint is None:
            return [self._describe(self._sampler.sample(logits, self.reply), logits)]
        mask = (self._trial.constraint if self._trial else self._constraint).mask_for(logits)
        trial = self._trial or self._new_trial(self._constraint, mask)
        if trial is None:
            return [self._describe(self._sampler.sample(logits, self.reply, mask.biases), logits)]
        trial.take(logits, mask)
        self._trial = None if trial.over else trial
        return list(trial.held) if trial.over else []

    def add(self, token: int) -> None:
        """Put a token in the reply. It must not be an end token."""
        self.reply.append(token)
        if self._constraint:
            self._constraint.advance(token)

    def forced(self) -> list[Choice]:
        """Tokens that must follow the reply, and need no logits."""
        if self._constraint is None or self._trial or self._logprob:
            return []
        # A banned one is left to the sampler, which says that no token remains.
        usable = takewhile(lambda t: self._sampler.bias(t) > -math.inf, self._constraint.forced())
        return [Choice(token, None) for token in usable]

    def forced_on_trial(self) -> list[int]:
        """Tokens that must follow `held`. A trial needs their logits, to weigh them."""
        return self._trial.constraint.forced() if self._trial else []

    def close(self) -> None:
        """Let go of the grammar's state, which is large, while the reply may be kept for long."""
        self._constraint = self._trial = None

    def _new_trial(self, constraint: Constraint, mask: Mask) -> Trial | None:
        from pyengine.sampling.trials import Start, trial_for

        room = self._most - len(self.reply)
        return trial_for(Start(self.reply, room, constraint, self._sampler, self._describe), mask)

    def _describe(self, token: int, logits: Floats) -> Choice:
        return Choice(token, self._logprob(logits, token) if self._logprob else None)
