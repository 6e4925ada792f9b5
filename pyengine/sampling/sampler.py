"""Choosing the next token from a row of logits."""

import math
import operator
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyengine.arguments import checked_token_id
from pyengine.errors import Error
from pyengine.native.graph import Floats
from pyengine.sampling.logprobs import likeliest
from pyengine.sampling.options import Options

_GREEDY_BELOW = 1e-6
_FEW = 64
_WORD = 2**64 - 1


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): output `position` of a SplitMix64 stream that the seed picks."""
    return (_mix(_mix(seed) + position * 0x9E3779B97F4A7C15) >> 11) / 2**53


def _mix(state: int) -> int:
    state = (state + 0x9E3779B97F4A7C15) & _WORD
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _WORD
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _WORD
    return state ^ state >> 31


class Sampler:
    """A pure function of the logits, the tokens so far and the seed.

    It keeps no running state, so a token is the same whether it is decoded alone, in a batch or
    to check a draft. The steps come in transformers' order: bias, penalties, temperature, top-k,
    top-p, min-p.
    """

    def __init__(self, options: Options, prompt: Sequence[int], vocabulary_size: int) -> None:
        """`options` come from `resolve_options`."""
        biases = options["logit_bias"]
        for token in biases:
            checked_token_id(token, vocabulary_size, "logit_bias token")
        seed = options["seed"]
        self.seed = int.from_bytes(os.urandom(8)) if seed is None else seed
        self._options = options
        self._prompt = np.array(prompt, np.intp)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._top_k = options["top_k"] if options["top_k"] < vocabulary_size else 0
        self._greedy = options["temperature"] < _GREEDY_BELOW or self._top_k == 1
        self._repeats = options["repeat_penalty"] != 1 and options["repeat_last_n"] != 0
        self._counts = bool(options["presence_penalty"] or options["frequency_penalty"])
        self._adjusts = bool(self._repeats or self._counts or biases)

    @property
    def spread(self) -> float:
        """The temperature, or 0 if the likeliest token is always taken."""
        return 0.0 if self._greedy else self._options["temperature"]

    def bias(self, token: int) -> float:
        return self._options["logit_bias"].get(token, 0.0)

    def sample(self, logits: Floats, reply: Sequence[int], mask: Floats | None = None) -> int:
        """The token that follows the prompt and `reply`. `mask` is a constraint's."""
        if mask is not None:
            logits = logits + mask
        position = len(self._prompt) + len(reply)
        if not self._adjusts:
            return self._choose(logits, position)
        generated = np.array(reply, np.intp)
        recent = self._recent(generated)
        # Changing a few logits and putting them back is cheaper than copying the vocabulary.
        logits = logits if logits.flags.writeable else logits.copy()
        touched = np.concatenate([self._biased, recent, generated])
        original = logits[touched]
        try:
            self._adjust(logits, recent, generated)
            return self._choose(logits, position)
        finally:
            logits[touched] = original

    def adjusted(self, logits: Floats, reply: Sequence[int]) -> Floats:
        """The logits with the biases and penalties that `sample` would apply."""
        if not self._adjusts:
            return logits
        generated = np.array(reply, np.intp)
        logits = logits.copy()
        self._adjust(logits, self._recent(generated), generated)
        return logits

    def pick(self, scores: Sequence[float], reply: Sequence[int]) -> int:
        """The index of one of some log-probabilities, drawn as the next token would be."""
        return self._choose(np.array(scores, np.float32), len(self._prompt) + len(reply))

    def _recent(self, generated: NDArray[np.intp]) -> NDArray[np.intp]:
        if not self._repeats:
            return generated[:0]
        window = self._options["repeat_last_n"]
        history = np.concatenate([self._prompt, generated])
        return history if window < 0 else history[-window:]

    def _adjust(
        self, logits: Floats, recent: NDArray[np.intp], generated: NDArray[np.intp]
    ) -> None:
        options = self._options
        logits[self._biased] += self._biases
        if self._repeats:
            scores, penalty = logits[recent], options["repeat_penalty"]
            logits[recent] = np.where(scores < 0, scores * penalty, scores / penalty)
        if self._counts:
            logits[generated] -= options["presence_penalty"]  # once, however often a token repeats
            np.subtract.at(logits, generated, np.float32(options["frequency_penalty"]))

    def _choose(self, logits: Floats, position: int) -> int:
        count = 1 if self._greedy else self._top_k or _FEW
        tokens = likeliest(logits, min(count, len(logits)))
        best = logits.item(tokens.item(0))
        if best == -math.inf:
            raise Error(
                "no token is left to choose: logit_bias bans all that the reply allows, "
                "or the model's suppress_tokens does"
            )
        if self._greedy:
            return tokens.item(0)
        return self._draw(logits, tokens, best, uniform(self.seed, position))

    def _draw(self, logits: Floats, tokens: NDArray[np.int32], best: float, chance: float) -> int:
        """Walk down from the likeliest token, ranking no more of them than decide the draw."""
        top_p, min_p = self._options["top_p"], self._options["min_p"]
        temperature = self._options["temperature"]
        total = 0.0
        if not self._top_k:
            with np.errstate(over="ignore"):
                scaled = (logits - best) / temperature
            total = float(np.exp(scaled, out=scaled).sum())
        while True:
            weights, mass = _weigh(logits, tokens, best, temperature)
            kept = len(tokens)
            ranked_all = self._top_k > 0 or kept == len(logits) or weights[-1] == 0
            if ranked_all:
                total = mass[-1]
            if top_p < 1:
                kept = min(kept, bisect_left(mass, top_p * total) + 1)
            if min_p > 0:
                kept = min(kept, bisect_right(weights, -min_p, key=operator.neg))
            if ranked_all or kept < len(tokens):
                return tokens.item(bisect_right(mass, chance * mass[kept - 1]))
            if top_p == 1 and min_p == 0 and chance * total < mass[-1]:
                return tokens.item(bisect_right(mass, chance * total))
            tokens = likeliest(logits, len(tokens) * 16)


def _weigh(
    logits: Floats, tokens: NDArray[np.int32], best: float, temperature: float
) -> tuple[Any, Any]:
    """The tokens' probabilities relative to the best one's, and their running sums."""
    if len(tokens) > _FEW:
        many = np.exp((logits[tokens].astype(np.float64) - best) / temperature)
        return many, many.cumsum()
    # A step of the model leaves the caches cold, and then each NumPy call costs more than this.
    few = [math.exp((logits.item(token) - best) / temperature) for token in tokens.tolist()]
    return few, list(accumulate(few))
