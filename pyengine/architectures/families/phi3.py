"""Phi-3 and Phi-4: queries, keys and values come from one matrix, and so do gate and up."""

from typing import Any

from pyengine.architectures import hub_rope
from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value


class Model(Decoder):
    def feed_forward(self, x: Value, layer: Parameters) -> Value:
        width = self.inner_widths[layer.index]
        gate, up = layer.linear(x, "ffn_up", 2 * width).split(width, width)
        return layer.linear(ops.activate(gate, self.activation) * up, "ffn_down", self.width)


class Hub(Translation):
    model_type = "phi3"
    window_period = 0
    partial_rope = True
    unread = Translation.unread | {"layer_types"}
    defaults = Translation.defaults | {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    rope_kinds = hub_rope.KINDS | dict.fromkeys(["su", "yarn"], hub_rope.KINDS["longrope"])
    layer_names = Translation.layer_names | {
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }

    def promised(self, config: Settings) -> list[str]:
        return ["attn_qkv.weight"]

    def config(self, model: Decoder) -> dict[str, Any]:
        return super().config(model) | {
            "rope_parameters": hub_rope.to_hub(model.rope, model.head_size, only_longrope=True),
            hub_rope.ORIGINAL: model.rope.original_context,
        }
