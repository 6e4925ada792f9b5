"""OLMo 2 and 3: norms follow each branch, and queries and keys are normalized as whole rows."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.hub_rope import ORIGINAL
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.translation import Translation
from pyengine.native.graph import Value


class Model(Decoder):
    window_period = 4

    def configure(self) -> None:
        self.window_rope_base = self.window_rope_base or self.rope.base  # and never scaled

    def block(self, x: Value, layer: Parameters) -> Value:
        x = x + self.norm(self.attention(x, layer), layer, "post_attention_norm")
        return x + self.norm(self.feed_forward(x, layer), layer, "post_ffw_norm")

    def head_norm(self, x: Value, layer: Parameters, name: str) -> Value:
        return self.norm(x, layer, name)


class Hub(Translation):
    model_type = "olmo2"
    defaults = Translation.defaults | {"rms_norm_eps": 1e-5}
    layer_names = Translation.layer_names | {
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }

    def config(self, model: Decoder) -> dict[str, Any]:
        return super().config(model) | {"model_type": "olmo3" if model.window else "olmo2"}


class Olmo3Hub(Hub):
    model_type = "olmo3"
    rope_by_layer = True
    unread = Hub.unread | {ORIGINAL}
    defaults = Hub.defaults | {"rope_theta": 500000.0, "sliding_window": 4096}
    window_period = Model.window_period
