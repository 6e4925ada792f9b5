"""Qwen3.5-MoE and Qwen3.6: a Qwen3.5 with routed experts, and one that every token goes through."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import qwen35
from pyengine.architectures.family import Family
from pyengine.architectures.layers import experts
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + qwen35.mix_tokens(rms_norm(x, scope, "attn_norm"), scope)
    normed = rms_norm(x, scope, "post_attention_norm")
    routed = experts.mixture(normed, scope, experts.route(normed, scope))
    return x + (routed + experts.shared_expert(normed, scope))


QWEN3_5_MOE = ModelType(
    "qwen3_5_moe_text",
    [*qwen35.LAYERS, experts.TRANSLATION, experts.SHARED_EXPERT],
    wrapper="qwen3_5_moe",
    defaults=qwen35.DEFAULTS
    | {
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    },
)
FAMILY = Family(decoder(block), [QWEN3_5_MOE], defaults=qwen35.GGUF_DEFAULTS)
