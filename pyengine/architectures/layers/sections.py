"""Rope in sections, for models that see: a pair turns by a token's time, row or column.

Text has the same position in all three, so for text this is plain rope.
"""

from typing import Any

import numpy as np

from pyengine.architectures.layers import hub_rope, rope
from pyengine.architectures.layers.heads import head_size
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, Translation
from pyengine.native import ops
from pyengine.native.graph import Value

SECTIONS = "rope.dimension_sections"
AXES = 3


def rotate(x: Value, scope: Scope) -> Value:
    return ops.rope(x, scope.shared(_angles), head_size(scope), pairs="halves")


def translation(usual: list[int]) -> Translation:
    """It follows rope's own translation. llama.cpp wants a fourth section, which is empty."""

    def to_gguf(config: Settings) -> Keys:
        stated = Settings(hub_rope.parameters(config).values, defaults={"mrope_section": usual})
        return {SECTIONS: [*_sections(stated, "mrope_section"), 0]}

    def to_hub(model: Scope) -> Keys:
        own = {"mrope_section": _sections(model.settings, SECTIONS), "mrope_interleaved": True}
        return {"rope_parameters": {"partial_rotary_factor": 1.0} | hub_rope.to_hub(model) | own}

    return Translation(to_gguf=to_gguf, to_hub=to_hub)


def _angles(model: Scope) -> Value:
    """The axes take turns among the pairs, until each has had its section. Time has the rest."""
    plain = model.shared(rope.Rope)
    counts = _sections(model.settings, SECTIONS)
    axes = [i % AXES if i // AXES < counts[i % AXES] else 0 for i in range(plain.size // 2)]
    scaled = rope.frequencies(plain.base, plain.size) / plain.slowdown(long=model.long_rope)
    return ops.rotation(scaled.astype(np.float32), plain.magnitude, axes=axes)


def _sections(settings: Settings, key: str) -> list[Any]:
    stated = settings.get(key)
    if not isinstance(stated, list) or [type(each) for each in stated[:AXES]] != [int] * AXES:
        raise settings.fault(key, stated, f"a list of {AXES} integers")
    return stated[:AXES]
