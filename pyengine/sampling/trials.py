"""Trying tokens out before they join a constrained reply, so that it says what the model meant.

A model that means "3 March 2024" gives "3" a high probability, and a date may start with it. Only
the next token shows that every valid ending is unlikely. So such tokens are held back, and the
model reads them on trial. Each trial takes one row of logits at a time, and says what to read next.
"""

from __future__ import annotations

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from pyengine.native.graph import Floats
from pyengine.sampling.constraint import Constraint, Mask
from pyengine.sampling.logprobs import Choice, likeliest, log_total
from pyengine.sampling.sampler import Sampler
from pyengine.sampling.values import Place

MOST_HELD = 24  # tokens of one value; a longer one is tried in parts
MOST_STEPS = 48  # of one search, after which it only finishes the value under way
# Tokens tried at one position. Where choices begin, single letters crowd the top.
_BRANCHES = 32
_HALF = math.log(0.5)
_DETOUR = 3.0  # in nats: how far a value may fall behind the best start before it is set aside
_SAMPLED_WITHIN = 3.0  # in nats at temperature 1: rarer values than this are not looked for


class Start(NamedTuple):
    """The reply as it stands when a trial begins, and until it is over."""

    reply: Sequence[int]
    room: int  # how many more tokens it may have
    constraint: Constraint
    sampler: Sampler
    describe: Callable[[int, Floats], Choice]  # a token, chosen from these logits


def trial_for(start: Start, mask: Mask) -> Trial | None:
    """None where the next token can simply be sampled."""
    if mask.allowed == 1 or not _is_narrow(mask):
        return None
    constraint = start.constraint
    between_calls = constraint.grammar.call_opener and constraint.place is Place.BETWEEN
    if between_calls and constraint.may_end and constraint.end_tokens:
        return NextCall(start)
    return ValueSearch(start)


def _is_narrow(mask: Mask) -> bool:
    """Whether few tokens are allowed, as in a date or a choice, and not most words, as in text."""
    return mask.allowed <= max(64, len(mask.biases) // 32)


class Trial(ABC):
    """`held` is what the model is to read next, or, once `over`, what joins the reply."""

    def __init__(self, start: Start) -> None:
        self.held: tuple[Choice, ...] = ()
        self.over = False
        self.constraint = start.constraint.copy()  # after `held`, until the trial is over
        self._start = start
        self._sampler = start.sampler
        self._longest = min(start.room, MOST_HELD)

    @abstractmethod
    def take(self, logits: Floats, mask: Mask) -> None:
        """Go on from the logits that follow `held`."""

    @property
    def _tokens(self) -> list[int]:
        return [*self._start.reply, *(choice.token for choice in self.held)]

    def _hold(self, choices: tuple[Choice, ...]) -> None:
        kept = len(self.held)
        if choices[:kept] != self.held:
            self.constraint = self._start.constraint.copy()
            kept = 0
        for choice in choices[kept:]:
            self.constraint.advance(choice.token)
        self.held = choices

    def _conclude(self, choices: tuple[Choice, ...]) -> None:
        self.held = choices
        self.over = True


@dataclass(order=True, frozen=True)
class _Value:
    """A value, or the start of one. The likeliest sorts first."""

    surprise: float  # its negated log-probability, by the model alone
    choices: tuple[Choice, ...] = field(compare=False)
    whole: bool = field(compare=False)


class ValueSearch(Trial):
    """Samples a value as usual, unless the mask takes most of its probability away.

    It then goes back, and compares whole values by the model's own probability: a best-first
    search, in which a start that is less likely than the best whole value is given up.
    """

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._surprise = 0.0  # of `held`
        self._log_kept = 0.0  # the share of the sampled value's probability that the mask left
        self._steps = 0  # since the search began
        self._has_gone_back = False
        self._starts: list[_Value] = []  # a heap
        self._wholes: list[_Value] = []

    def take(self, logits: Floats, mask: Mask) -> None:
        biased = self._sampler.biased(logits)  # a penalty would shun the digits that a date repeats
        logprobs = biased + mask.biases - np.float32(log_total(biased))
        allowed = logprobs[logprobs > -math.inf]
        if self.held and len(allowed):  # what the first token loses, every value loses alike
            self._log_kept += min(0.0, log_total(allowed))

        def longer(token: int) -> _Value:
            choices = (*self.held, self._start.describe(token, logits))
            whole = self._is_whole(token, len(choices), mask)
            return _Value(self._surprise - logprobs.item(token), choices, whole)

        tokens = likeliest(logprobs, min(_BRANCHES, len(allowed))).tolist() if len(allowed) else []
        if self._log_kept >= _HALF and not self._steps:
            sampled = self._sampler.sample(logits, self._tokens, mask.biases)
            self._set_aside([longer(token) for token in tokens if token != sampled])
            self._go_to(longer(sampled))
        else:
            self._search([longer(token) for token in tokens])

    def _is_whole(self, token: int, length: int, mask: Mask) -> bool:
        """Free text ends a value too: the likeliest of all texts would be the shortest."""
        return self.constraint.ends_value(token) or length == self._longest or not _is_narrow(mask)

    def _set_aside(self, values: list[_Value]) -> None:
        for value in values:
            if value.whole:
                self._wholes.append(value)
            else:
                heapq.heappush(self._starts, value)

    def _search(self, values: list[_Value]) -> None:
        """`values` are one token longer than `held`, with the likeliest first."""
        self._steps += 1
        deeper = next((value for value in values if not value.whole), None)
        self._set_aside([value for value in values if value is not deeper])
        if deeper and self._is_worth_finishing(deeper):
            self._go_to(deeper)
            return
        self._set_aside([deeper] if deeper else [])
        has_steps_left = self._steps < MOST_STEPS or not self._wholes
        if has_steps_left and self._starts and self._may_win(self._starts[0]):
            self._has_gone_back = True
            self._go_to(heapq.heappop(self._starts))
            return
        scores = np.array([-value.surprise for value in self._wholes] or [-math.inf], np.float32)
        self._conclude(self._wholes[self._sampler.pick(scores, self._start.reply)].choices)

    def _is_worth_finishing(self, value: _Value) -> bool:
        """Going on is cheaper than going back, and a whole value rules out many starts.

        The first value is always finished, so a search never does worse than the mask alone.
        """
        if self._has_gone_back and self._starts and self._steps < MOST_STEPS // 2:
            return value.surprise < self._starts[0].surprise + _DETOUR and self._may_win(value)
        return self._may_win(value)

    def _may_win(self, start: _Value) -> bool:
        best = min((value.surprise for value in self._wholes), default=math.inf)
        return start.surprise < best + _SAMPLED_WITHIN * self._sampler.spread

    def _go_to(self, value: _Value) -> None:
        if value.whole:
            self._conclude(value.choices)
        else:
            self._surprise = value.surprise
            self._hold(value.choices)


class NextCall(Trial):
    """After a tool call, only another call or the end may come. Prose means the end."""

    def __init__(self, start: Start) -> None:
        super().__init__(start)
        self._chance = 1.0  # that the model would begin a call by itself
        self._end: Choice | None = None

    def take(self, logits: Floats, mask: Mask) -> None:
        ends = self.constraint.end_tokens
        adjusted = self._sampler.adjusted(logits, self._tokens)
        self._end = self._end or self._start.describe(max(ends, key=adjusted.item), logits)
        calling = np.exp(adjusted + mask.biases - log_total(adjusted))
        calling[ends] = 0
        self._chance *= float(calling.sum())
        if self._prefers(self._end):
            self._conclude((self._end,))
            return
        token = self._sampler.sample(logits, self._tokens, mask.biases)
        choices = (*self.held, self._start.describe(token, logits))
        text = b"".join(self.constraint.spelling(choice.token) for choice in choices)
        has_begun = self.constraint.grammar.call_opener.encode() in text
        if has_begun or token in ends or len(choices) == self._longest:
            self._conclude(choices)
        else:
            self._hold(choices)

    def _prefers(self, end: Choice) -> bool:
        """All that is no call counts for the end, unless the caller has a bias against ending."""
        weight = math.exp(min(self._sampler.bias(end.token), 0.0))
        return (1 - self._chance) * weight > self._chance
