"""Gemma 2: norms on both sides of each branch, soft caps, and a window in every other layer."""

from typing import Any, ClassVar

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation
from pyengine.native.graph import Value

SCORE_CAP, LOGIT_CAP = "attn_logit_softcapping", "final_logit_softcapping"


class Model(Decoder):
    default_activation = "gelu_pytorch_tanh"
    default_window, window_period = 4096, 2
    layers_of_27b = 46
    default_caps: ClassVar[dict[str, float]] = {SCORE_CAP: 50.0, LOGIT_CAP: 30.0}

    def configure(self) -> None:
        # llama.cpp's files leave out the scale, which is unusual in the 27B model alone.
        size = self.width / self.heads if self.layers == self.layers_of_27b else self.head_size
        self.score_scale = self.settings.number("attention.scale", size**-0.5)
        stated = Settings(
            {key: self.settings.get(key, cap) for key, cap in self.default_caps.items()}
        )
        self.score_cap, self.logit_cap = stated.number(SCORE_CAP, 0), stated.number(LOGIT_CAP, 0)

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
    window_period = Model.window_period
    gain_offset = 1.0
    defaults = Translation.defaults | {
        **Model.default_caps,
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
    caps = Model.default_caps.keys()

    def settings(self, config: Settings) -> dict[str, Any]:
        caps = {key: config.number(key, 0) for key in self.caps}
        scale = config.number("query_pre_attn_scalar") ** -0.5
        window = self.window(config)  # stated even as 0, since GGUF has a default
        own = {"attention.scale": scale, "attention.sliding_window": window}
        return super().settings(config) | caps | own

    def config(self, model: Decoder) -> dict[str, Any]:
        caps = {SCORE_CAP: model.score_cap or None, LOGIT_CAP: model.logit_cap or None}
        scalar = round(model.score_scale**-2)
        return super().config(model) | caps | {"query_pre_attn_scalar": scalar}
