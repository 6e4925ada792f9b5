"""Rotary position angles, from GGUF's keys and factor tensors."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import MAX_POSITIONS, Settings
from pyengine.errors import ModelFileError
from pyengine.native import ops
from pyengine.native.graph import Value

FACTORS = "rope_freqs.weight"
SHORT_FACTORS, LONG_FACTORS = "rope_factors_short.weight", "rope_factors_long.weight"


class Rope:
    """The rotation of the leading `size` values of each head."""

    def __init__(self, settings: Settings, weights: Parameters, head_size: int) -> None:
        self.settings = settings
        self.size = settings.count("rope.dimension_count", head_size, most=head_size)
        self.base = settings.number("rope.freq_base", 10000.0)
        if self.size % 2:
            raise settings.fault("rope.dimension_count", self.size, "even")
        if self.base <= 1:
            raise settings.fault("rope.freq_base", self.base, "above 1")
        kinds = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}
        self.kind = settings.choice("rope.scaling.type", kinds, "linear")
        factor = settings.number("rope.scaling.factor", 0) or settings.number(
            "rope.scale_linear", 0
        )
        scaled = self.kind in ("linear", "yarn") or "rope.scaling.factor" in settings.overridden
        self.factor = factor if factor and scaled else 1.0

        self.two_regimes = self.kind == "longrope" or weights.has(LONG_FACTORS)
        names = [FACTORS] if weights.has(FACTORS) else []
        names += [SHORT_FACTORS, LONG_FACTORS] if self.two_regimes else []
        self.divisors = {name: _divisors(weights, name, self.size // 2) for name in names}

    @property
    def original_context(self) -> int:
        """The context of training, before any scaling stretched it."""
        context = self.settings.count("context_length", most=MAX_POSITIONS)
        key = "rope.scaling.original_context_length"
        return self.settings.count(key, 0, most=MAX_POSITIONS) or context

    @property
    def magnitude(self) -> float:
        """What cosines and sines are multiplied by."""
        magnitude = self.settings.number("rope.scaling.attn_factor", 1.0)
        if self.kind == "yarn":
            damping = self.settings.number("rope.scaling.yarn_log_multiplier", 0)
            magnitude *= yarn_magnitude(self.factor) / yarn_magnitude(self.factor, damping)
            return self.settings.number("rope.scaling.yarn_attn_factor", magnitude)
        return magnitude

    def turns(self) -> tuple[float, float]:
        """YaRN keeps pairs that turn more often than the first, and fully slows the second's."""
        fast = self.settings.number("rope.scaling.yarn_beta_fast", 32.0)
        return fast, self.settings.number("rope.scaling.yarn_beta_slow", 1.0)

    def slowdown(self, *, long: bool) -> NDArray[np.float64]:
        """What each pair's frequency is divided by. `long` picks LongRoPE's regime."""
        slowdown = np.full(self.size // 2, self.factor)
        if self.kind == "yarn":
            ramp = self._yarn_ramp()
            slowdown = 1 / (ramp / self.factor + (1 - ramp))
        for name in (FACTORS, LONG_FACTORS if long else SHORT_FACTORS):
            slowdown = slowdown * self.divisors.get(name, 1.0)
        return slowdown

    def angles(self, *, long: bool) -> Value:
        scaled = frequencies(self.base, self.size) / self.slowdown(long=long)
        return ops.rotation(scaled.astype(np.float32), self.magnitude)

    def _yarn_ramp(self) -> NDArray[np.float64]:
        fast, slow = (
            self.size / 2 * math.log(self.original_context / (math.tau * turns), self.base)
            for turns in self.turns()
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), self.size - 1)
        return np.clip((np.arange(self.size / 2) - first) / (last - first or 0.001), 0, 1)


def frequencies(base: float, size: int) -> NDArray[np.float64]:
    return np.power(base, -np.arange(0, size, 2) / size, dtype=np.float64)


def plain_angles(base: float, size: int) -> Value:
    return ops.rotation(frequencies(base, size).astype(np.float32))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _divisors(weights: Parameters, name: str, pairs: int) -> NDArray[np.float64]:
    divisors = weights.floats(name, pairs)
    if not (np.isfinite(divisors).all() and (divisors >= np.finfo(np.float32).tiny).all()):
        raise ModelFileError(f"The model's {name} holds factors that are not positive numbers.")
    return divisors.astype(np.float64)
