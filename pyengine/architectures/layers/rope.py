"""Rotary position embedding, from GGUF's keys and factor tensors."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.architectures.layers.heads import full_head_size, head_size
from pyengine.architectures.layers.windows import slides
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS, Settings
from pyengine.architectures.tensors import Order
from pyengine.architectures.translation import Translation
from pyengine.errors import ModelFileError
from pyengine.native import ops
from pyengine.native.graph import Value

FACTORS = "rope_freqs.weight"
SHORT_FACTORS = "rope_factors_short.weight"
LONG_FACTORS = "rope_factors_long.weight"
BASE = "rope.freq_base"
SIZE = "rope.dimension_count"
WINDOW_BASE = "rope.freq_base_swa"
REFUSED: dict[str, list[object]] = {
    "rope.scaling.alpha": [0],
    "rope.scaling.yarn_ext_factor": [1, -1],
    "rope.scaling.yarn_truncate": [True],
}


class Context(NamedTuple):
    """The lengths of context that a model's positions allow."""

    default: int
    longest: int
    long_rope: bool = False  # whether a context beyond the default takes other factors


def rotate(x: Value, scope: Scope, pairs: Literal["adjacent", "halves"] = "halves") -> Value:
    """Turn each head by its token's position. Windowed blocks may have a base of their own."""
    own_angles = slides(scope) and scope.settings.number(WINDOW_BASE, 0)
    angles = scope.shared(_window_angles if own_angles else _angles)
    return ops.rope(x, angles, head_size(scope), pairs=pairs)


def rotate_adjacent(x: Value, scope: Scope) -> Value:
    """For a family whose GGUF pairs adjacent values, where the hub pairs a head's halves."""
    return rotate(x, scope, "halves" if scope.hub_order else "adjacent")


def _adjacent_order(model: Scope, name: str) -> Order | None:
    if not name.endswith(("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")):
        return None
    size = model.shared(Rope).size
    rows = np.arange(model.rows(name.replace(".bias", ".weight"))).reshape(
        -1, full_head_size(model)
    )
    rows[:, :size] = rows[:, np.arange(size).reshape(2, -1).T.ravel()]
    return Order(rows.ravel())


ADJACENT_PAIRS = Translation(order=_adjacent_order)


def share_of_head(share: float) -> Callable[[Settings], int]:
    """A default of SIZE, for a family whose rope turns only part of each head."""

    def size(settings: Settings) -> int:
        usual = settings.count("embedding_length") // settings.count("attention.head_count")
        return int(share * settings.count("attention.key_length", usual))

    return size


def context(model: Scope) -> Context:
    """YaRN stretches the trained context. LongRoPE is at its best within the original one."""
    rope = model.shared(Rope)
    trained = longest = model.settings.count("context_length", most=MAX_POSITIONS)
    if rope.kind == "yarn":
        longest = max(trained, min(int(rope.original_context * rope.factor), MAX_POSITIONS))
    default = min(rope.original_context, longest) if rope.two_regimes else trained
    return Context(default, longest, rope.two_regimes)


class Rope:
    """The rotation of the leading `size` values of each head."""

    def __init__(self, model: Scope) -> None:
        self.settings = settings = model.settings
        settings.refuse(REFUSED)
        whole = full_head_size(model)
        self.size = settings.count(SIZE, whole, most=whole)
        self.base = settings.number(BASE)
        if self.size % 2:
            raise settings.fault(SIZE, self.size, "even")
        if self.base <= 1:
            raise settings.fault(BASE, self.base, "above 1")
        kinds = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}
        self.kind = settings.choice("rope.scaling.type", kinds, "linear")
        factor = settings.number("rope.scaling.factor", 0) or settings.number(
            "rope.scale_linear", 0
        )
        scaled = self.kind in ("linear", "yarn") or "rope.scaling.factor" in settings.overridden
        self.factor = factor if factor and scaled else 1.0

        self.two_regimes = self.kind == "longrope" or model.has(LONG_FACTORS)
        names = [FACTORS] if model.has(FACTORS) else []
        names += [SHORT_FACTORS, LONG_FACTORS] if self.two_regimes else []
        self.divisors = {name: _divisors(model, name, self.size // 2) for name in names}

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

    def _yarn_ramp(self) -> NDArray[np.float64]:
        fast, slow = (
            self.size / 2 * math.log(self.original_context / (math.tau * turns), self.base)
            for turns in self.turns()
        )
        first = max(math.floor(fast), 0)
        last = min(math.ceil(slow), self.size - 1)
        return np.clip((np.arange(self.size / 2) - first) / (last - first or 0.001), 0, 1)


def frequencies(base: float, size: int) -> NDArray[np.float64]:
    return np.power(base, -np.arange(0, size, 2) / size, dtype=np.float64)


def _angles(model: Scope) -> Value:
    rope = model.shared(Rope)
    scaled = frequencies(rope.base, rope.size) / rope.slowdown(long=model.long_rope)
    return ops.rotation(scaled.astype(np.float32), rope.magnitude)


def _window_angles(model: Scope) -> Value:
    """These are never scaled: a window is no longer than it was in training."""
    settings = model.settings
    whole = settings.count("attention.key_length_swa", model.shared(Rope).size)
    size = settings.count("rope.dimension_count_swa", whole)
    return ops.rotation(frequencies(settings.number(WINDOW_BASE), size).astype(np.float32))


def yarn_magnitude(factor: float, strength: float = 1.0) -> float:
    return 1 + 0.1 * strength * math.log(max(factor, 1))


def _divisors(model: Scope, name: str, pairs: int) -> NDArray[np.float64]:
    divisors = model.floats(name, pairs)
    if not (np.isfinite(divisors).all() and (divisors >= np.finfo(np.float32).tiny).all()):
        raise ModelFileError(f"The model's {name} holds factors that are not positive numbers.")
    return divisors.astype(np.float64)
