"""Granite: a Llama with four constant factors."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_tokens, lm_head
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType, Translation
from pyengine.native.graph import Value

FACTORS = {
    "attention_multiplier": "attention.scale",
    "embedding_multiplier": "embedding_scale",
    "logits_scaling": "logit_scale",
    "residual_multiplier": "residual_scale",
}


def embed(model: Scope) -> Value:
    model.settings.refuse({"rope.scaling.finetuned": [True]})  # false turns rope off
    return embed_tokens(model) * model.settings.number("embedding_scale")


def block(x: Value, scope: Scope) -> Value:
    share = scope.settings.number("residual_scale")
    scale = scope.settings.number("attention.scale")
    normed = rms_norm(x, scope, "attn_norm")
    x = x + attention(normed, scope, rotate=rope.rotate_adjacent, scale=scale) * share
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope) * share


def head(x: Value, model: Scope) -> Value:
    return lm_head(x * (1 / model.settings.number("logit_scale")), model)


GRANITE = ModelType(
    "granite",
    [*llama.LAYERS, hub_rope.TRANSLATION, rope.ADJACENT_PAIRS, Translation(numbers=FACTORS)],
    defaults=llama.DEFAULTS | dict.fromkeys(FACTORS, 1.0),
)
# Its models differ in all their constants, so none has a default.
FAMILY = Family(decoder(block, embed=embed, head=head), [GRANITE])
