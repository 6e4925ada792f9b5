"""Rope settings, between the forms of transformers' configs and GGUF's keys and tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from pyengine.architectures.layers import heads, rope
from pyengine.architectures.layers.windows import FULL, SLIDING, window_length
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS, Settings, unsupported
from pyengine.architectures.translation import Translation

ORIGINAL = "original_max_position_embeddings"
SECTIONS = ("rope_scaling", "rope_parameters", FULL, SLIDING)
# What those may hold, each key with any value or with one of those listed.
KNOWN_KEYS: dict[str, list[Any] | None] = {
    **dict.fromkeys(["type", "rope_type", "rope_theta", "partial_rotary_factor", "factor"]),
    **dict.fromkeys([ORIGINAL, "max_position_embeddings", "attention_factor"]),
    **dict.fromkeys(["low_freq_factor", "high_freq_factor", "short_factor", "long_factor"]),
    **dict.fromkeys(["beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"]),
    **dict.fromkeys(["mrope_section", "mrope_interleaved"]),  # these concern only pictures
    **dict.fromkeys(["attn_factor", "finetuned"]),  # transformers passes over these
    "extrapolation_factor": [1],
    "llama_4_scaling_beta": None,
}
UNROTATED = 1e30  # GGUF's divisor for a pair that does not turn

# Each gives GGUF's keys, and its factor tensors as arrays, for `size` rotated values.
Scaling = Callable[[Settings, int], dict[str, Any]]


def translation(
    *,
    partial: bool = False,
    by_layer: bool = False,
    kinds: Mapping[str, Scaling] | None = None,
    head_size: Callable[[Settings], int] = heads.hub_head_size,
) -> Translation:
    """Rope's keys, and its factor tensors as arrays.

    `partial` lets rope leave a part of each head alone, and `by_layer` lets windowed layers have
    settings of their own. `kinds` are the values of `rope_type`.
    """

    def read(config: Settings) -> dict[str, Any]:
        split = is_by_layer(config)
        if split and not by_layer:
            raise unsupported("rope_parameters", "by layer type", ["one set for all layers"])
        stated = parameters(config)
        keys = to_gguf(stated, head_size(config), kinds or KINDS)
        if keys["rope.dimension_count"] != head_size(config) and not partial:
            stated.refuse({"partial_rotary_factor": [1]})
        if by_layer:
            windowed = parameters(config, SLIDING)
            windowed.refuse({"rope_type": ["default"]})
            if base := windowed.number("rope_theta", None if split else 0):
                keys[rope.WINDOW_BASE] = base
        return keys

    def write(model: Scope) -> dict[str, Any]:
        stated = to_hub(model)
        if partial:  # the default of such a model's config may be less than the whole
            stated.setdefault("partial_rotary_factor", 1.0)
        if window_length(model) and (base := model.settings.number(rope.WINDOW_BASE, 0)):
            stated = {FULL: stated, SLIDING: {"rope_type": "default", "rope_theta": base}}
        return {"rope_parameters": stated}

    return Translation(to_gguf=read, to_hub=write)


def stated_keys(config: Settings) -> dict[str, Any]:
    """All that a config's rope sections hold, for any type of layer."""
    keys: dict[str, Any] = {}
    for name in config.values.keys() & SECTIONS:
        section = Settings(config.section(name))
        keys |= {key: value for key, value in section.values.items() if key not in SECTIONS}
        keys |= stated_keys(section)
    return keys


def is_by_layer(config: Settings) -> bool:
    stated = config.section("rope_scaling") | config.section("rope_parameters")
    return FULL in stated or SLIDING in stated


def parameters(config: Settings, layer_type: str = FULL) -> Settings:
    """Gather one layer type's parameters from the places where a config may state them."""
    scaling = config.section("rope_scaling")
    stated = config.section("rope_parameters")
    if FULL in scaling:  # the older key, in the newer form
        stated = scaling
        scaling = {}
    if stated.keys() & {FULL, SLIDING}:
        stated = Settings(stated).section(layer_type) | (scaling if layer_type == FULL else {})
    else:
        stated = (scaling or stated) if layer_type == FULL else {}
    context = config.get("max_position_embeddings")
    gathered = {
        "rope_type": stated.get("type", "default"),
        "rope_theta": config.get("rope_theta" if layer_type == FULL else "rope_local_base_freq"),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        ORIGINAL: context,
    } | stated
    gathered[ORIGINAL] = config.get(ORIGINAL, gathered[ORIGINAL])
    if layer_type == FULL and "rope_theta" in config.overridden:
        gathered["rope_theta"] = config.get("rope_theta")
    return Settings(gathered | {"max_position_embeddings": context})


def to_gguf(stated: Settings, head_size: int, kinds: Mapping[str, Scaling]) -> dict[str, Any]:
    scaling = stated.choice("rope_type", kinds)
    share = stated.number("partial_rotary_factor", 1.0)
    size = head_size if scaling is _proportional else int(head_size * share)
    if not 2 <= size <= head_size:
        raise stated.fault("partial_rotary_factor", share, "a share of a head, up to 1")
    keys = {"rope.dimension_count": size, "rope.freq_base": stated.number("rope_theta")}
    return keys | scaling(stated, size)


def to_hub(model: Scope, *, only_longrope: bool = False) -> dict[str, Any]:
    """`only_longrope`: the family's config takes no other kind of scaling."""
    source = model.shared(rope.Rope)
    head_size = heads.full_head_size(model)
    stated: dict[str, Any] = {"rope_type": "default", "rope_theta": source.base}
    if source.size != head_size:
        stated["partial_rotary_factor"] = source.size / head_size
    short, long = source.slowdown(long=False), source.slowdown(long=True)
    stretch = {ORIGINAL: source.original_context, "attention_factor": source.magnitude}
    # LongRoPE can state any factors, such as Llama 3's, whose formula GGUF does not keep.
    factors = {"short_factor": short.tolist(), "long_factor": long.tolist()}
    longrope = stated | {"rope_type": "longrope"} | stretch | factors
    if only_longrope and (short != 1).any():
        return longrope
    if (unrotated := short > UNROTATED / 2).any():
        stated |= {
            "rope_type": "proportional",
            "partial_rotary_factor": 1 - float(unrotated.mean()),
        }
        return stated | ({"factor": float(short[0])} if short[0] != 1 else {})
    if source.kind == "yarn" and not (source.divisors or only_longrope):
        turns = dict(zip(("beta_fast", "beta_slow"), source.turns(), strict=True))
        return stated | {"rope_type": "yarn", "factor": source.factor} | stretch | turns
    if source.divisors or source.magnitude != 1:
        return longrope
    return stated | ({"rope_type": "linear", "factor": source.factor} if source.factor != 1 else {})


def _linear(stated: Settings, size: int) -> dict[str, Any]:
    return {"rope.scaling.type": "linear", "rope.scaling.factor": stated.number("factor")}


def _llama3(stated: Settings, size: int) -> dict[str, Any]:
    low, high = stated.number("low_freq_factor"), stated.number("high_freq_factor")
    turns = (
        original_context(stated) * rope.frequencies(stated.number("rope_theta"), size) / math.tau
    )
    kept = np.clip((turns - low) / (high - low), 0, 1) if high > low else turns >= low
    return {rope.FACTORS: 1 / ((1 - kept) / stated.number("factor") + kept)}


def _yarn(stated: Settings, size: int) -> dict[str, Any]:
    truncates = stated.values.get("truncate", True) or False  # transformers takes null for false
    Settings({"truncate": truncates}).refuse({"truncate": [True]})
    factor = _stretch(stated)
    magnitude = usual = rope.yarn_magnitude(factor)
    strength = stated.number("mscale", 0)
    damping = stated.number("mscale_all_dim", 0)
    if strength and damping:
        magnitude = rope.yarn_magnitude(factor, strength) / rope.yarn_magnitude(factor, damping)
    magnitude = stated.number("attention_factor", magnitude)
    return {
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": factor,
        "rope.scaling.original_context_length": original_context(stated),
        "rope.scaling.attn_factor": magnitude / usual,
        "rope.scaling.yarn_beta_fast": stated.number("beta_fast", 0) or 32.0,
        "rope.scaling.yarn_beta_slow": stated.number("beta_slow", 0) or 1.0,
    }


def _longrope(stated: Settings, size: int) -> dict[str, Any]:
    original = original_context(stated)
    usual = math.sqrt(1 + math.log(max(_stretch(stated), 1), max(original, 2)))
    return {
        "rope.scaling.original_context_length": original,
        "rope.scaling.attn_factor": stated.number("attention_factor", usual),
        rope.SHORT_FACTORS: np.array(stated.numbers("short_factor", size // 2)),
        rope.LONG_FACTORS: np.array(stated.numbers("long_factor", size // 2)),
    }


def _proportional(stated: Settings, size: int) -> dict[str, Any]:
    turning = np.arange(size // 2) < stated.number("partial_rotary_factor", 1.0) * size // 2
    return {rope.FACTORS: np.where(turning, stated.number("factor", 1.0), UNROTATED)}


def original_context(stated: Settings) -> int:
    return stated.count(ORIGINAL, most=MAX_POSITIONS)


def _stretch(stated: Settings) -> float:
    return stated.number(
        "factor", stated.number("max_position_embeddings") / original_context(stated)
    )


KINDS: dict[str, Scaling] = {
    "default": lambda stated, size: {},
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
    "proportional": _proportional,
}
TRANSLATION = translation()
