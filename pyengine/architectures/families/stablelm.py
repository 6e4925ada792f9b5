"""StableLM: a Llama with LayerNorm, and rope over part of each head."""

from pyengine.architectures.decoder import DECODER, DENSE, decoder
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.heads import full_head_size, query_heads
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, ModelType, Translation, biases
from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Value

REFUSED = {"qk_layernorm": [False], "use_parallel_residual": [False]}


def block(x: Value, scope: Scope) -> Value:
    if scope.index == 0 and not scope.hub_order:
        refuse_variants(scope)
    x = x + attention(layer_norm(x, scope, "attn_norm"), scope)
    return x + gated_feed_forward(layer_norm(x, scope, "ffn_norm"), scope)


def refuse_variants(scope: Scope) -> None:
    """Only a GGUF's tensors tell: its use_parallel_residual is true where a config had none."""
    found = {
        "qk_layernorm": scope.has("attn_q_norm.weight"),
        "use_parallel_residual": not scope.has("ffn_norm.weight"),
    }
    Settings(found).refuse(REFUSED)


def require_plain_shapes(model: Scope) -> Keys:
    biased = any(model.block(0).has(f"{name}.bias") for name in ("attn_output", "ffn_down"))
    if biased or query_heads(model) * full_head_size(model) != model.width:
        raise UnsupportedModelError(
            "it has biases only on queries, keys and values, and heads that add up to its width."
        )
    return {}


# What Nemotron has as well.
LAYERS = (*DECODER, *DENSE, norms.LAYER_NORM, hub_rope.translation(partial=True))

STABLELM = ModelType(
    "stablelm",
    [
        *LAYERS,
        feed_forward.activation("silu"),
        biases("use_qkv_bias", "attn_q", "attn_k", "attn_v"),
        Translation(refused=REFUSED, to_hub=require_plain_shapes),
    ],
    unread={"attention_bias", "mlp_bias", "rope_pct"},
    defaults={
        "layer_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "num_key_value_heads": 32,
        "partial_rotary_factor": 0.25,
        "rope_theta": 10000.0,
    },
)
FAMILY = Family(
    decoder(block, norm=layer_norm),
    [STABLELM],
    eps_key=norms.LAYER_EPS,
    defaults={rope.BASE: 10000.0, rope.SIZE: rope.share_of_head(0.25)},
)
