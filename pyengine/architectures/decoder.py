"""The causal decoder: embeddings, a stack of blocks, a norm and a head."""

from collections.abc import Callable

from pyengine.architectures.family import Forward
from pyengine.architectures.layers import attention, embeddings, feed_forward, heads
from pyengine.architectures.layers.norms import Norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS, Settings
from pyengine.architectures.translation import Keys, Translation, hub_block_count
from pyengine.native import ops
from pyengine.native.graph import Value


def decoder(
    block: Callable[[Value, Scope], Value],
    *,
    embed: Callable[[Scope], Value] = embeddings.embed_tokens,
    norm: Norm = rms_norm,
    final_norm: str = "output_norm",
    head: Callable[[Value, Scope], Value] = embeddings.lm_head,
) -> Callable[[Scope], Forward]:
    """The forward pass of a decoder that is made of this `block`."""

    def forward(model: Scope) -> Forward:
        model.settings.refuse({"attention.causal": [True]})
        x = ops.substitute(embed(model))  # a picture gives rows of its own
        residuals = []
        for scope in model.blocks():
            x = block(x, scope)
            residuals.append(x)
        hidden = norm(x, model, final_norm)
        logits = head(hidden, model) if embeddings.has_head(model) else None
        return Forward(hidden, logits, residuals)

    return forward


def _to_gguf(config: Settings) -> Keys:
    return {
        "block_count": hub_block_count(config),
        "context_length": config.count("max_position_embeddings", most=MAX_POSITIONS),
    }


def _to_hub(model: Scope) -> Keys:
    return {
        "num_hidden_layers": len(model.blocks()),
        "max_position_embeddings": model.settings.get("context_length"),
    }


STACK = Translation(
    counts={"hidden_size": "embedding_length"},
    names={"norm": "output_norm"},
    block_names={"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm"},
    to_gguf=_to_gguf,
    to_hub=_to_hub,
    refused={
        "is_causal": [True],
        "quantization_config": [],
        "use_bidirectional_attention": [False, "vision"],
    },
)
# What all decoders have. A family adds its norms, its positions and its feed-forward network.
DECODER = (
    STACK,
    embeddings.TRANSLATION,
    heads.TRANSLATION,
    attention.TRANSLATION,
    attention.BIASES,
)
DENSE = (feed_forward.TRANSLATION, feed_forward.BIASES)
