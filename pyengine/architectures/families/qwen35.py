"""Qwen3.5: three layers in four run the gated delta rule; the fourth gates Qwen3's attention."""

from typing import Any

from pyengine.architectures import hub_rope
from pyengine.architectures.decoder import Decoder
from pyengine.architectures.delta_net import DeltaNetDecoder, DeltaNetTranslation
from pyengine.architectures.families import qwen3
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings, periodic, shortest_pattern
from pyengine.native import ops
from pyengine.native.graph import Value

RECURRENT, INTERVAL = "attention.recurrent_layers", "full_attention_interval"


class Model(DeltaNetDecoder, qwen3.Model):
    def configure(self) -> None:
        self.recurrent = recurrent_layers(self)
        super().configure()
        drafting = self.settings.count("nextn_predict_layers", 0, most=self.layers - 1)
        self.layers -= drafting
        self.weights.skip(*(f"blk.{self.layers + i}." for i in range(drafting)))

    def block(self, x: Value, layer: Parameters) -> Value:
        mixer = self.delta_net if self.recurrent[layer.index] else self.attention
        x = x + mixer(self.norm(x, layer, "attn_norm"), layer)
        return x + self.feed_forward(self.norm(x, layer, "post_attention_norm"), layer)

    def attention(self, x: Value, layer: Parameters) -> Value:
        size = self.head_size
        both, keys, values = self.project(x, layer, 2 * self.heads)
        queries, gate = (ops.take(both, at, at + size, every=2 * size) for at in (0, size))
        mixed = self.attend(queries, self.write_kv(keys, values, layer), layer)
        return layer.linear(mixed * ops.activate(gate, "sigmoid"), "attn_output", self.width)


class Hub(DeltaNetTranslation):
    model_type, wrapper = "qwen3_5_text", "qwen3_5"
    gain_offset = 1.0
    partial_rope = True
    defaults = DeltaNetTranslation.defaults | {
        "head_dim": 256,
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 128,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 32,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "partial_rotary_factor": 0.25,
    }
    refused = DeltaNetTranslation.refused | {"hidden_act": ["silu"]}
    layer_names = DeltaNetTranslation.layer_names | {
        "post_attention_layernorm": "post_attention_norm"
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        usual = periodic(config.count(INTERVAL, 4), self.layers(config))
        recurrent = self.layers_of_type(config, "linear_attention", usual)
        period = shortest_pattern(recurrent)
        return super().settings(config) | {
            **({INTERVAL: period} if period and period != recurrent else {RECURRENT: recurrent}),
            # Text gives all three sections the same position, but llama.cpp needs the key.
            "rope.dimension_sections": [11, 11, 10, 0],
        }

    def config(self, model: Decoder) -> dict[str, Any]:
        recurrent = recurrent_layers(model)[: model.layers]
        return super().config(model) | {
            "layer_types": ["linear_attention" if each else hub_rope.FULL for each in recurrent],
            "partial_rotary_factor": model.rope.size / model.head_size,
        }


def recurrent_layers(model: Decoder) -> list[bool]:
    settings = model.settings
    return settings.pattern(RECURRENT, settings.count("block_count"), settings.count(INTERVAL, 4))
