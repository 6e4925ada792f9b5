"""nomic-bert: BERT with rope in place of learned positions, a gate, and no biases."""

from pyengine.architectures.encoder import ENCODER, encoder
from pyengine.architectures.families import bert
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_tokens, embed_types
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType, Translation
from pyengine.native.graph import Value


def embed(model: Scope) -> Value:
    return layer_norm(embed_tokens(model) + embed_types(model), model, "token_embd_norm")


def block(x: Value, scope: Scope) -> Value:
    x = layer_norm(x + attention(x, scope), scope, "attn_output_norm")
    return layer_norm(x + gated_feed_forward(x, scope), scope, "layer_output_norm")


OWN = Translation(
    names={"emb_ln": "token_embd_norm"},
    block_names={
        "attn.Wqkv": "attn_qkv",
        "attn.out_proj": "attn_output",
        "norm1": "attn_output_norm",
        "mlp.fc11": "ffn_up",
        "mlp.fc12": "ffn_gate",
        "mlp.fc2": "ffn_down",
        "norm2": "layer_output_norm",
    },
    counts={"intermediate_size": feed_forward.WIDTH},
    # The keys of the authors' own code.
    refused={
        "activation_function": ["swiglu"],
        "causal": [False],
        "moe_every_n_layers": [0],
        "parallel_block": [False],
        "prenorm": [False],
        "rotary_emb_fraction": [1],
        "rotary_emb_interleaved": [False],
        "scale_attn_by_inverse_layer_idx": [False],
        "scale_attn_weights": [True],
    },
)
NOMIC_BERT = ModelType(
    "nomic_bert",
    [
        *ENCODER,
        bert.EMBEDDINGS,
        OWN,
        norms.LAYER_NORM,
        feed_forward.activation("silu"),
        hub_rope.TRANSLATION,
    ],
    root="nomic_bert",
    blocks="encoder.layers",
    ignored=bert.BERT.ignored,
    synonyms={
        "layer_norm_epsilon": "layer_norm_eps",
        "max_trained_positions": "max_position_embeddings",
        "n_embd": "hidden_size",
        "n_head": "num_attention_heads",
        "n_inner": "intermediate_size",
        "n_layer": "num_hidden_layers",
        "rotary_emb_base": "rope_theta",
    },
    unread={"rotary_scaling_factor"},  # for texts beyond the trained positions
    defaults={"layer_norm_eps": 1e-12, "max_position_embeddings": 2048, "rope_theta": 1000.0},
)
FAMILY = Family(
    encoder(block, embed=embed),
    [NOMIC_BERT],
    defaults={rope.BASE: 1000.0},
    eps_key=norms.LAYER_EPS,
    bidirectional=True,
)
