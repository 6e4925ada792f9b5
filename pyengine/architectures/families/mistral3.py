"""Ministral 3: a Llama whose queries grow with position, but only past the original context."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope, windows
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, ModelType, Translation

GROWTH = "attention.temperature_scale"


def context(model: Scope) -> rope.Context:
    """No operation scales by position, so the context ends where the growth would begin."""
    usual = rope.context(model)
    if not model.settings.number(GROWTH, 0):
        return usual
    longest = min(usual.longest, model.shared(rope.Rope).original_context)
    return rope.Context(min(usual.default, longest), longest, usual.long_rope)


def to_gguf(config: Settings) -> Keys:
    stated = hub_rope.parameters(config)
    return {
        GROWTH: stated.number("llama_4_scaling_beta", 0),
        "rope.scaling.original_context_length": hub_rope.original_context(stated),
    }


def to_hub(model: Scope) -> Keys:
    growth = {
        "llama_4_scaling_beta": model.settings.number(GROWTH, 0),
        hub_rope.ORIGINAL: model.shared(rope.Rope).original_context,
    }
    return {"rope_parameters": hub_rope.to_hub(model) | growth}


MINISTRAL3 = ModelType(
    "ministral3",
    [
        *llama.LAYERS,
        llama.UNBIASED,
        windows.translation(windows.every(0)),
        hub_rope.TRANSLATION,
        rope.ADJACENT_PAIRS,
        Translation(to_gguf=to_gguf, to_hub=to_hub),
    ],
    unread={"layer_types"},
    defaults=llama.DEFAULTS
    | {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    },
)
FAMILY = Family(decoder(llama.block), [MINISTRAL3], context=context)
