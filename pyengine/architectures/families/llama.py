"""Llama, Mistral and Mixtral: the plain decoder, from which other families differ a little."""

from dataclasses import replace

from pyengine.architectures.decoder import DECODER, DENSE, decoder
from pyengine.architectures.family import Family
from pyengine.architectures.layers import experts, feed_forward, hub_rope, norms, rope, windows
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
    normed = rms_norm(x, scope, "ffn_norm")
    if scope.settings.count(experts.COUNT, 0):
        return x + experts.mixture(normed, scope, experts.route(normed, scope), feed_forward.WIDTH)
    return x + gated_feed_forward(normed, scope)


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

LLAMA = ModelType("llama", [*LAYERS, *ROPE], wrapper="idefics3", defaults=DEFAULTS)
SMOLVLM2 = replace(LLAMA, wrapper="smolvlm")
MISTRAL = ModelType(
    "mistral",
    [*LAYERS, *ROPE, UNBIASED, windows.translation(windows.every(0))],
    wrapper="mistral3",
    defaults=DEFAULTS
    | {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
MIXTRAL_EXPERTS = Translation(
    counts={"num_local_experts": experts.COUNT, "num_experts_per_tok": experts.CHOSEN},
    block_names={
        **experts.TRANSLATION.block_names,
        **experts.names("block_sparse_moe.experts").block_names,
        "block_sparse_moe.gate": "ffn_gate_inp",
        "block_sparse_moe.experts.0.w1": "ffn_gate.0",
        "block_sparse_moe.experts.0.w3": "ffn_up.0",
        "block_sparse_moe.experts.0.w2": "ffn_down.0",
    },
)
MIXTRAL = ModelType(
    "mixtral",
    [*MISTRAL.translations, MIXTRAL_EXPERTS],
    synonyms={"num_experts": "num_local_experts"},
    unread={"layer_types"},
    defaults={
        "max_position_embeddings": 131072,
        "num_experts_per_tok": 2,
        "num_key_value_heads": 8,
        "num_local_experts": 8,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    },
)
FAMILY = Family(
    decoder(block),
    [LLAMA, MISTRAL, MIXTRAL, SMOLVLM2],
    defaults={rope.BASE: lambda settings: 1e6 if settings.get(experts.COUNT) else 10000.0},
)
