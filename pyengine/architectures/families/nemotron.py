"""Nemotron-4 and Minitron: StableLM's attention, and a squared ReLU with no gate."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import stablelm
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, norms, rope
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import plain_feed_forward
from pyengine.architectures.layers.norms import layer_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(layer_norm(x, scope, "attn_norm"), scope)
    return x + plain_feed_forward(layer_norm(x, scope, "ffn_norm"), scope)


NEMOTRON = ModelType(
    "nemotron",
    [*stablelm.LAYERS, norms.GAINS_AROUND_ZERO, feed_forward.activation("relu2")],
    spellings={"layer_norm_eps": "norm_eps"},
    unread={"normalization", "rope_percent", "rope_percentage"},
    defaults={
        "max_position_embeddings": 4096,
        "norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
        "rope_theta": 10000.0,
    },
)
FAMILY = Family(
    decoder(block, norm=layer_norm),
    [NEMOTRON],
    defaults={
        rope.BASE: 10000.0,
        rope.SIZE: rope.share_of_head(0.5),
        feed_forward.ACTIVATION: "relu2",
    },
    eps_key=norms.LAYER_EPS,
)
