"""Nemotron-4 and Minitron: StableLM's attention, and a squared ReLU with no gate."""

from pyengine.architectures.families import stablelm
from pyengine.architectures.layer_norm import LayerNormDecoder


class Model(LayerNormDecoder):
    gated = False
    default_activation = "relu2"


class Hub(stablelm.PartialRope):
    model_type = "nemotron"
    eps_key = "norm_eps"
    default_activation = Model.default_activation
    gain_offset = 1.0
    defaults = stablelm.PartialRope.defaults | {
        "max_position_embeddings": 4096,
        "norm_eps": 1e-5,
        "partial_rotary_factor": 0.5,
    }
