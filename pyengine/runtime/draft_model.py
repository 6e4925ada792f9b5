"""Drafts from a smaller model that has the same vocabulary."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from time import perf_counter

import numpy as np

from pyengine.errors import Error
from pyengine.native.graph import Floats
from pyengine.runtime.prefixes import PrefixCache
from pyengine.runtime.runner import Runner
from pyengine.runtime.sharing import Sharing
from pyengine.runtime.speculation import MOST_DRAFTED
from pyengine.runtime.state import Pool, State
from pyengine.sampling import Options, Sampler

log = logging.getLogger(__name__)

_ASSUMED_CHANCE = 0.7  # of a right guess, until some have been checked
_PROMPT_ROWS_PER_TOKEN = 8  # reading a long prompt pays only once the reply proves long too


class DraftModel:
    """What the drafters of all requests share. Only the latest conversation is cached."""

    def __init__(self, runner: Runner, context_length: int, limit: float) -> None:
        self.runner = runner
        self.context_length = context_length
        self.prefixes = PrefixCache(budget=0)
        self.pool = Pool(limit, self.prefixes.evict, runner.allocator)
        self.seconds = 0.0  # of a one-row step

    def step(self, state: State, tokens: list[int], wanted: int, *, tentative: bool) -> Floats:
        started = perf_counter()
        segment = state.segment(tokens, wanted, tentative=tentative)
        [rows] = self.runner.step([segment])
        self.runner.verify()
        state.advance(segment)
        if len(tokens) == 1:
            seconds = perf_counter() - started
            known = self.seconds or seconds
            self.seconds = known + 0.1 * (min(seconds, 2 * known) - known)
        return rows


class ModelDrafter:
    """Guesses with the request's own sampler: the same random numbers make the models agree."""

    def __init__(
        self, model: DraftModel, sampler: Sampler, prompt_length: int, options: Options
    ) -> None:
        self._model = model
        self._sampler = sampler
        self._prompt_length = prompt_length
        self._cache = options["cache"]
        self._sharing = Sharing(options["cache_scope"], [prompt_length])
        self._state: State | None = None
        self._chance = _ASSUMED_CHANCE
        self._guesses: list[int] = []
        self._guessed_at = 0
        self._failed = False

    @property
    def seconds(self) -> float:
        return self._model.seconds

    def chances(self, tokens: list[int]) -> Sequence[float]:
        if self._state is None:
            self._state = State(self._model.runner.layout, self._model.pool)
            if self._cache:
                keys = np.array(tokens, np.int64)
                self._model.prefixes.resume(self._state, keys, len(keys) - 1, self._sharing.scope)
        self._learn(self._state, tokens)
        affordable = _PROMPT_ROWS_PER_TOKEN * (len(tokens) - self._prompt_length)
        backlog = len(tokens) - self._state.length
        if self._failed or not 0 < backlog <= self._model.runner.rows + affordable:
            return ()
        return [self._chance] * min(MOST_DRAFTED, self._model.context_length - len(tokens))

    def draft(self, tokens: list[int], count: int) -> list[int]:
        assert self._state is not None
        try:
            self._guesses = self._guess(self._state, tokens, count)
            self._guessed_at = len(tokens)
        except (Error, OSError) as error:
            log.warning("Going on without the draft model: %s", error)
            self._failed = True
            self._state = None
        return self._guesses

    def rewind(self, length: int) -> None:
        if self._state is not None:
            # The last token is fed again, since a guess needs its logits.
            settled = self._guessed_at if self._guesses else length
            self._state.rewind(settled)
            self._state.truncate(min(settled, length - 1))
        self._guesses = []

    def finish(self, tokens: list[int]) -> None:
        if self._state is not None and self._cache:
            self._learn(self._state, tokens)
            self._model.prefixes.keep(
                self._state.snapshot(np.array(tokens, np.int64)), self._sharing
            )
        self._state = None

    def _guess(self, state: State, tokens: list[int], count: int) -> list[int]:
        model = self._model
        backlog = tokens[state.length :]
        if len(backlog) > model.runner.rows:  # a step at a time, so that streams do not stall
            model.step(state, backlog[: model.runner.rows], 0, tentative=False)
            return []
        reply = tokens[self._prompt_length :]
        for index in range(count):
            logits = model.step(state, backlog, 1, tentative=index > 0)[0]
            backlog = [self._sampler.sample(logits, reply)]
            reply += backlog
        return reply[-count:]

    def _learn(self, state: State, tokens: list[int]) -> None:
        """Compare the last guesses with what came, and take the wrong ones back."""
        if not self._guesses:
            # Text changes, so a drafter that has fallen out of use gets another try in time.
            self._chance += 0.003 * max(0.0, _ASSUMED_CHANCE - self._chance)
            return
        agreed = self._guessed_at
        for guess, token in zip(self._guesses, tokens[agreed:], strict=False):
            self._chance += 0.06 * ((guess == token) - self._chance)
            if guess != token:
                break
            agreed += 1
        state.rewind(min(agreed, max(len(tokens) - 1, self._guessed_at)))
        self._guesses = []
