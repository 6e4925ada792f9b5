"""Gemma 2: norms on both sides of each branch, soft caps, and a window in every other block."""

from functools import partial

from pyengine.architectures.decoder import DECODER, DENSE, decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_tokens, lm_head
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import ModelType, Translation
from pyengine.native import ops
from pyengine.native.graph import Value

SCALE = "attention.scale"
SCORE_CAP = "attn_logit_softcapping"
LOGIT_CAP = "final_logit_softcapping"
GELU = "gelu_pytorch_tanh"


def embed(model: Scope) -> Value:
    return embed_tokens(model) * float(model.width**0.5)


def block(x: Value, scope: Scope) -> Value:
    scale = scope.settings.number(SCALE)
    cap = scope.settings.number(SCORE_CAP, 0)
    branch = attention(rms_norm(x, scope, "attn_norm"), scope, scale=scale, cap=cap)
    x = x + rms_norm(branch, scope, "post_attention_norm")
    branch = gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)
    return x + rms_norm(branch, scope, "post_ffw_norm")


def head(x: Value, model: Scope) -> Value:
    logits = lm_head(x, model)
    cap = model.settings.number(LOGIT_CAP, 0)
    return ops.soft_cap(logits, cap) if cap else logits


def usual_scale(settings: Settings, blocks_of_27b: int) -> float:
    """llama.cpp's files leave out the scale, which is unusual in the 27B model alone."""
    size = settings.count("embedding_length") / settings.count("attention.head_count")
    if settings.count("block_count") != blocks_of_27b:
        size = settings.count("attention.key_length", int(size))
    return float(size**-0.5)


def soft_cap(key: str) -> Translation:
    """No cap is null on the hub, and 0 in GGUF."""
    return Translation(
        to_gguf=lambda config: {key: config.number(key, 0)},
        to_hub=lambda model: {key: model.settings.number(key, 0) or None},
    )


SCORE_SCALE = Translation(
    to_gguf=lambda config: {SCALE: config.number("query_pre_attn_scalar") ** -0.5},
    to_hub=lambda model: {"query_pre_attn_scalar": round(model.settings.number(SCALE) ** -2)},
)
# What all Gemmas have.
LAYERS = (
    *DECODER,
    *DENSE,
    norms.RMS_NORM,
    feed_forward.activation(GELU),
    soft_cap(LOGIT_CAP),
    Translation(
        block_names={
            "post_attention_layernorm": "post_attention_norm",
            "pre_feedforward_layernorm": "ffn_norm",
            "post_feedforward_layernorm": "post_ffw_norm",
        },
        # Stated even as 0, since a GGUF without it has the family's default.
        to_gguf=lambda config: {windows.LENGTH: windows.hub_length(config)},
    ),
)
SPELLINGS = {"hidden_act": "hidden_activation"}
DEFAULTS = llama.DEFAULTS | {
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}
CAPS = {SCORE_CAP: 50.0, LOGIT_CAP: 30.0}

GEMMA2 = ModelType(
    "gemma2",
    [
        *LAYERS,
        SCORE_SCALE,
        soft_cap(SCORE_CAP),
        norms.GAINS_AROUND_ZERO,
        hub_rope.TRANSLATION,
        windows.translation(windows.every(2)),
    ],
    spellings=SPELLINGS,
    defaults=DEFAULTS | CAPS,
)
FAMILY = Family(
    decoder(block, embed=embed, head=head),
    [GEMMA2],
    defaults={
        rope.BASE: 10000.0,
        **CAPS,
        SCALE: partial(usual_scale, blocks_of_27b=46),
        feed_forward.ACTIVATION: GELU,
        windows.LENGTH: 4096,
        windows.PATTERN: 2,
    },
)
