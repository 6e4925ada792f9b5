"""Choosing the next token from a row of logits."""

import math
import operator
import os
from bisect import bisect_left, bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pyengine.arguments import checked_token_id
from pyengine.errors import Error
from pyengine.native.graph import Floats
from pyengine.sampling.logprobs import likeliest
from pyengine.sampling.options import Options

_GREEDY_BELOW = 1e-6
_FEW = 64  # tokens to rank at first, which mostly decide the draw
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
        return self.pick(self.adjusted(logits, reply), reply)

    def biased(self, logits: Floats) -> Floats:
        """A copy of the logits, with `logit_bias` added."""
        logits = logits.copy()
        logits[self._biased] += self._biases
        return logits

    def adjusted(self, logits: Floats, reply: Sequence[int]) -> Floats:
        """The logits with the biases and penalties that `sample` would apply."""
        options = self._options
        if not (self._repeats or self._counts or options["logit_bias"]):
            return logits
        generated = np.array(reply, np.intp)
        logits = self.biased(logits)
        if self._repeats:
            window = options["repeat_last_n"]
            history = np.concatenate([self._prompt, generated])
            recent = history if window < 0 else history[-window:]
            scores = logits[recent]
            penalty = options["repeat_penalty"]
            logits[recent] = np.where(scores < 0, scores * penalty, scores / penalty)
        if self._counts:
            logits[generated] -= options["presence_penalty"]  # once, however often a token repeats
            np.subtract.at(logits, generated, np.float32(options["frequency_penalty"]))
        return logits

    def pick(self, logits: Floats, reply: Sequence[int]) -> int:
        """The index of one of any logits, drawn as the token after `reply` would be."""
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
        chance = uniform(self.seed, len(self._prompt) + len(reply))
        return self._draw(logits, tokens, best, chance)

    def _draw(self, logits: Floats, tokens: NDArray[np.int32], best: float, chance: float) -> int:
        """Walk down from the likeliest token, ranking no more of them than decide the draw."""
        top_p = self._options["top_p"]
        min_p = self._options["min_p"]
        temperature = self._options["temperature"]
        total = 0.0
        if not self._top_k:
            with np.errstate(over="ignore"):
                scaled = (logits - best) / temperature
            total = float(np.exp(scaled, out=scaled).sum())
        while True:
            weights = np.exp((logits[tokens].astype(np.float64) - best) / temperature)
            mass = weights.cumsum()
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
