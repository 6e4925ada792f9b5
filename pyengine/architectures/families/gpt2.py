"""GPT-2: learned positions, LayerNorm, biases throughout, and no gate."""

from pyengine.architectures.decoder import DECODER, decoder
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, norms
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import (
    embed_positions,
    embed_tokens,
    learned_context,
    lm_head,
)
from pyengine.architectures.layers.feed_forward import plain_feed_forward
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.checkpoints import Tensor
from pyengine.native.graph import Value

PROJECTIONS = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")


def embed(model: Scope) -> Value:
    return embed_tokens(model) + embed_positions(model)


def block(x: Value, scope: Scope) -> Value:
    scope.promise("attn_qkv.weight", *(f"{name}.bias" for name in PROJECTIONS))
    x = x + attention(layer_norm(x, scope, "attn_norm"), scope, rotate=None)
    return x + plain_feed_forward(layer_norm(x, scope, "ffn_norm"), scope)


def head(x: Value, model: Scope) -> Value:
    # A few of the final values are a hundred times the rest, which one int8 term would lose.
    return lm_head(x, model, precise=True)


def to_gguf(config: Settings) -> Keys:
    return {feed_forward.WIDTH: config.count("n_inner", 4 * config.count("n_embd"))}


def transposed(tensor: Tensor) -> Tensor:
    """The hub holds the blocks' matrices as [in, out]."""
    is_matrix = len(tensor.shape) == 2 and tensor.name.startswith("blk.")
    return tensor.transposed() if is_matrix else tensor


OWN = Translation(
    names={"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"},
    block_names={
        "ln_1": "attn_norm",
        "attn.c_attn": "attn_qkv",
        "attn.c_proj": "attn_output",
        "ln_2": "ffn_norm",
        "mlp.c_fc": "ffn_up",
        "mlp.c_proj": "ffn_down",
    },
    to_gguf=to_gguf,
    to_hub=lambda model: {"n_inner": model.count(feed_forward.WIDTH)},
    refused={"scale_attn_by_inverse_layer_idx": [False], "scale_attn_weights": [True]},
    imported=transposed,
    exported=transposed,
)
GPT2 = ModelType(
    "gpt2",
    [*DECODER, norms.LAYER_NORM, feed_forward.activation("gelu_new"), OWN],
    root="transformer",
    blocks="h",
    spellings={
        "hidden_act": "activation_function",
        "hidden_size": "n_embd",
        "layer_norm_eps": "layer_norm_epsilon",
        "max_position_embeddings": "n_positions",
        "num_attention_heads": "n_head",
        "num_hidden_layers": "n_layer",
    },
    unread={"attention_bias"},
    defaults={"layer_norm_epsilon": 1e-5, "n_positions": 1024, "tie_word_embeddings": True},
)
FAMILY = Family(
    decoder(block, embed=embed, norm=layer_norm, head=head),
    [GPT2],
    defaults={feed_forward.ACTIVATION: "gelu_new"},
    context=learned_context,
    eps_key=norms.LAYER_EPS,
)
