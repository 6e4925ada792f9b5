"""Gemma 4: Gemma 3 with an embedding for each layer, and last layers that borrow their caches."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import gemma3
from pyengine.architectures.hub_rope import FULL, SLIDING
from pyengine.architectures.layer_inputs import (
    INPUT_NAMES,
    LayerInputDecoder,
    LayerInputTranslation,
)
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.shared_attention import (
    SHARED,
    SharedAttentionDecoder,
    SharedAttentionTranslation,
)
from pyengine.native.graph import Value

SCALE = "layer_output_scale.weight"


class Model(LayerInputDecoder, SharedAttentionDecoder, gemma3.Model):
    def configure(self) -> None:
        super().configure()
        self.score_scale = self.settings.number("attention.scale", 1.0)

    def block(self, x: Value, layer: Parameters) -> Value:
        x = super().block(x, layer)
        return x * float(layer.floats(SCALE, 1)[0]) if layer.has(SCALE) else x


class Hub(SharedAttentionTranslation, LayerInputTranslation, gemma3.Hub):
    model_type, wrapper = "gemma4_text", "gemma4"
    gain_offset = 0.0
    unread = gemma3.Hub.unread | {"query_pre_attn_scalar", "sliding_window_pattern"}
    defaults = gemma3.Hub.defaults | {
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "query_pre_attn_scalar": 1,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            SLIDING: {"rope_theta": 10000.0},
        },
        "sliding_window": 512,
    }
    refused = gemma3.Hub.refused | {"enable_moe_block": [False]}
    del refused["per_layer_config"]  # `full_layer` reads it
    layer_names = gemma3.Hub.layer_names | INPUT_NAMES | {"layer_scalar": SCALE}

    def settings(self, config: Settings) -> dict[str, Any]:
        keys = super().settings(config)
        inner, shared = keys["feed_forward_length"], keys[SHARED]
        last_inner = 2 * inner if config.flag("use_double_wide_mlp", False) else inner
        widths = [inner] * (self.layers(config) - shared) + [last_inner] * shared
        return keys | {"feed_forward_length": widths}

    def slides(self, config: Settings) -> list[bool]:
        return [*super().slides(config)[:-1], False]

    def promised(self, config: Settings) -> list[str]:
        return [*super().promised(config), SCALE]

    def config(self, model: Decoder) -> dict[str, Any]:
        doubled = model.inner_widths[-1] != model.inner_widths[0]
        return super().config(model) | {"use_double_wide_mlp": doubled}
