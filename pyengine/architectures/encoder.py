"""The bidirectional encoder: embeddings and a stack of blocks, in which a token sees all others."""

from collections.abc import Callable
from dataclasses import replace

from pyengine.architectures import decoder
from pyengine.architectures.family import Forward
from pyengine.architectures.layers import heads
from pyengine.architectures.layers.norms import Norm, no_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import Translation
from pyengine.native.graph import Value

CAUSAL = "attention.causal"


def encoder(
    block: Callable[[Value, Scope], Value],
    *,
    embed: Callable[[Scope], Value],
    norm: Norm = no_norm,
) -> Callable[[Scope], Forward]:
    """The forward pass of an encoder that is made of this `block`, with `norm` at its end."""

    def forward(model: Scope) -> Forward:
        model = replace(model, bidirectional=True, precise=True)
        model.settings.refuse({CAUSAL: [False]})
        x = embed(model)
        residuals = []
        for scope in model.blocks():
            x = block(x, scope)
            residuals.append(x)
        return Forward(norm(x, model, "output_norm"), None, residuals)

    return forward


# What all encoders have.
ENCODER = (
    Translation(
        counts=decoder.STACK.counts,
        to_gguf=lambda config: decoder.STACK.to_gguf(config) | {CAUSAL: False},
        refused={
            "add_cross_attention": [False],
            "is_causal": [False],
            "is_decoder": [False],
            "quantization_config": [],
        },
    ),
    heads.TRANSLATION,
)
