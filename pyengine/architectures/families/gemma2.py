"""Gemma 2: norms on both sides of each branch, soft caps, and a window in every other layer."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import MAX_POSITIONS, Settings, periodic
from pyengine.architectures.translation import Translation
from pyengine.native.graph import Value


class Model(Decoder):
    default_activation = "gelu_pytorch_tanh"
    default_window, window_period = 4096, 2
    layers_of_27b = 46

    def configure(self) -> None:
        # llama.cpp's files leave out the scale, which is unusual in the 27B model alone.
        size = self.width / self.heads if self.layers == self.layers_of_27b else self.head_size
        self.score_scale = self.settings.number("attention.scale", size**-0.5)
        self.score_cap = self.settings.number("attn_logit_softcapping", 0)
        self.logit_cap = self.settings.number("final_logit_softcapping", 0)

    def embed(self) -> Value:
        return super().embed() * float(self.width**0.5)

    def block(self, x: Value, layer: Parameters) -> Value:
        branch = self.attention(self.norm(x, layer, "attn_norm"), layer)
        x = x + self.norm(branch, layer, "post_attention_norm")
        branch = self.feed_forward(self.norm(x, layer, "ffn_norm"), layer)
        return x + self.norm(branch, layer, "post_ffw_norm")


class Hub(Translation):
    model_type = "gemma2"
    activation_key, default_activation = "hidden_activation", Model.default_activation
    gain_offset = 1.0
    defaults = Translation.defaults | {
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
        "head_dim": 256,
        "max_position_embeddings": 8192,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    layer_names = Translation.layer_names | {
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    caps: tuple[str, ...] = ("attn_logit_softcapping", "final_logit_softcapping")

    def settings(self, config: Settings) -> dict[str, Any]:
        caps = {key: cap for key in self.caps if (cap := config.number(key, 0))}
        scale = config.number("query_pre_attn_scalar") ** -0.5
        return super().settings(config) | caps | {"attention.scale": scale}

    def config(self, model: Decoder) -> dict[str, Any]:
        caps = {key: model.settings.number(key, 0) or None for key in self.caps}
        scalar = round(model.score_scale**-2)
        return super().config(model) | caps | {"query_pre_attn_scalar": scalar}

    def window(self, config: Settings) -> int:
        return config.count("sliding_window", most=MAX_POSITIONS)

    def default_slides(self, config: Settings) -> list[bool]:
        return periodic(Model.window_period, self.layers(config))
