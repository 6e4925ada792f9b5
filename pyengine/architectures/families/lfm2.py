"""LFM2: most layers replace Qwen3's attention by a gated convolution over the last few tokens."""

from typing import Any

from pyengine.architectures.convolution import ConvolutionDecoder, ConvolutionTranslation
from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import qwen3
from pyengine.architectures.hub_rope import FULL
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.native.graph import Value


class Model(ConvolutionDecoder, qwen3.Model):
    final_norm = "token_embd_norm"
    fewest_key_heads = 0  # which marks a convolution

    def attention(self, x: Value, layer: Parameters) -> Value:
        if self.key_heads[layer.index]:
            return super().attention(x, layer)
        return self.short_convolution(x, layer)


class Hub(ConvolutionTranslation):
    model_type, wrapper = "lfm2", "lfm2_vl"
    eps_key = "norm_eps"
    unread = ConvolutionTranslation.unread | {"hidden_act"}
    defaults = ConvolutionTranslation.defaults | {
        "block_ffn_dim_multiplier": 1.0,
        "conv_L_cache": 3,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    names = ConvolutionTranslation.names | {"embedding_norm": "token_embd_norm"}
    layer_names = ConvolutionTranslation.layer_names | {
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        keys = super().settings(
            Settings({"intermediate_size": inner_width(config)}).over(config.values)
        )
        layers, key_heads = range(self.layers(config)), keys["attention.head_count_kv"]
        attending = config.get("full_attn_idxs", [*layers])
        if not isinstance(attending, list):
            raise config.fault("full_attn_idxs", attending, "a list")
        convolves = self.layers_of_type(config, "conv", [i not in attending for i in layers])
        return keys | {"attention.head_count_kv": [0 if each else key_heads for each in convolves]}

    def config(self, model: Decoder) -> dict[str, Any]:
        return super().config(model) | {
            "block_auto_adjust_ff_dim": False,
            "layer_types": [FULL if heads else "conv" for heads in model.key_heads],
        }

    def is_tied(self, config: Settings) -> bool:
        return config.flag("tie_embedding", super().is_tied(config))


def inner_width(config: Settings) -> int:
    width = config.count("block_ff_dim", config.get("intermediate_size"))
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width, step = 2 * width // 3, config.count("block_multiple_of", 256)
    if multiplier := config.number("block_ffn_dim_multiplier", 0):
        return -(-int(multiplier * width) // step) * step
    return width
