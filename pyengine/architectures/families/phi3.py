"""Phi-3 and Phi-4: queries, keys and values come from one matrix, and so do gate and up."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import activate
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope)
    return x + fused_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


def fused_feed_forward(x: Value, scope: Scope) -> Value:
    width = scope.count(feed_forward.WIDTH)
    gate, up = scope.linear(x, "ffn_up", 2 * width).split(width, width)
    return scope.linear(activate(gate, scope) * up, "ffn_down", x.width)


def to_hub(model: Scope) -> Keys:
    return {
        "rope_parameters": hub_rope.to_hub(model, only_longrope=True),
        hub_rope.ORIGINAL: model.shared(rope.Rope).original_context,
    }


# Early configs had other names for LongRoPE.
ROPE_KINDS = hub_rope.KINDS | dict.fromkeys(["su", "yarn"], hub_rope.KINDS["longrope"])

PHI3 = ModelType(
    "phi3",
    [
        *llama.LAYERS,
        hub_rope.translation(partial=True, kinds=ROPE_KINDS),
        windows.translation(windows.every(0)),
        Translation(
            block_names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
            promised=lambda config: ["attn_qkv.weight"],
            to_hub=to_hub,
        ),
    ],
    unread={"layer_types", "attention_bias", "mlp_bias"},
    defaults=llama.DEFAULTS
    | {"max_position_embeddings": 4096, hub_rope.ORIGINAL: 4096, "rms_norm_eps": 1e-5},
)
FAMILY = Family(decoder(block), [PHI3], defaults={rope.BASE: 10000.0})
