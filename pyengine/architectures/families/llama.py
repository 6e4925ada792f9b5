"""Llama and Mistral: the plain decoder, from which most other families differ in a few things."""

from pyengine.architectures.decoder import DECODER, DENSE, decoder
from pyengine.architectures.family import Family, Forward
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.heads import full_head_size
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope, rotate=rope.rotate_adjacent)
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


def forward(model: Scope) -> Forward:
    model.settings.refuse({"expert_count": [0]})  # Mixtral goes by this name too
    return decoder(block)(model)


def require_whole_rope(model: Scope) -> Keys:
    if model.shared(rope.Rope).size != full_head_size(model):
        raise UnsupportedModelError("its rope turns all of a head.")
    return {}


# RMSNorm, rope, and a gated feed-forward network with SiLU. Relatives start from these.
LAYERS = (*DECODER, *DENSE, norms.RMS_NORM, feed_forward.activation("silu"))
DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6, "rope_theta": 10000.0}
# A NeMo archive may ask for partial rope, which transformers' Llama would pass over.
ROPE = (
    hub_rope.translation(partial=True),
    rope.ADJACENT_PAIRS,
    Translation(to_hub=require_whole_rope),
)
UNBIASED = Translation(refused={"attention_bias": [False], "mlp_bias": [False]})

LLAMA = ModelType("llama", [*LAYERS, *ROPE], defaults=DEFAULTS)
MISTRAL = ModelType(
    "mistral",
    [*LAYERS, *ROPE, UNBIASED, windows.translation(windows.every(0))],
    wrapper="mistral3",
    defaults=DEFAULTS
    | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
FAMILY = Family(forward, [LLAMA, MISTRAL], defaults={rope.BASE: 10000.0})
