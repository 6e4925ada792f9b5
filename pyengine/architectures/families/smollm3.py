"""SmolLM3: a Llama that leaves rope out of every fourth block."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama, qwen2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings, periodic
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native.graph import Value

ROTATES = "attention.rope_pattern"
PERIOD = 4


def block(x: Value, scope: Scope) -> Value:
    rotate = rope.rotate_adjacent if scope.shared(rotating_blocks)[scope.index] else None
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope, rotate=rotate)
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


def rotating_blocks(model: Scope) -> list[bool]:
    return model.flags(ROTATES, PERIOD)


def hub_rotating_blocks(config: Settings) -> list[bool]:
    """In spite of its name, `no_rope_layers` holds 1 where rope is used."""
    period = config.count("no_rope_layer_interval", PERIOD)
    return config.pattern("no_rope_layers", hub_block_count(config), period)


def to_gguf(config: Settings) -> Keys:
    rotates = hub_rotating_blocks(config)
    return {} if rotates == periodic(PERIOD, len(rotates)) else {ROTATES: rotates}


def to_hub(model: Scope) -> Keys:
    return {"no_rope_layers": [int(rotates) for rotates in rotating_blocks(model)]}


def window_length(config: Settings) -> int:
    """A block that `layer_types` calls sliding does slide, whatever the switch says."""
    if config.get("layer_types") is None:
        return qwen2.window_length(config)
    return windows.hub_length(config)


def usual_windows(config: Settings) -> list[bool]:
    return [not rotates for rotates in hub_rotating_blocks(config)]


SMOLLM3 = ModelType(
    "smollm3",
    [
        *llama.LAYERS,
        hub_rope.TRANSLATION,
        rope.ADJACENT_PAIRS,
        windows.translation(usual_windows, window_length),
        Translation(to_gguf=to_gguf, to_hub=to_hub),
    ],
    defaults=llama.DEFAULTS
    | {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
)
FAMILY = Family(decoder(block), [SMOLLM3], defaults={rope.BASE: 5e6})
