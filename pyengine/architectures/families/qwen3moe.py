"""Qwen3-MoE: a Qwen3 in which a router picks a few of many small feed-forward networks."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import qwen3
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.native import ops
from pyengine.native.graph import Value

MAX_EXPERTS = 1024


class Model(qwen3.Model):
    def configure(self) -> None:
        self.experts = self.settings.count("expert_count", most=MAX_EXPERTS)
        self.chosen = self.settings.count("expert_used_count", most=self.experts)
        self.expert_width = self.settings.count("expert_feed_forward_length")
        self.renormalize = self.settings.flag("expert_weights_norm", True)

    def feed_forward(self, x: Value, layer: Parameters) -> Value:
        if is_dense(layer):
            return super().feed_forward(x, layer)
        scores = layer.linear(x, "ffn_gate_inp", self.experts)
        routing = ops.route(scores, self.chosen, renormalize=self.renormalize)

        def expert_linear(x: Value, role: str, rows: int, columns: int) -> Value:
            return ops.expert_linear(x, layer.experts(role, self.experts, rows, columns), routing)

        gate = expert_linear(x, "gate", self.expert_width, self.width)
        up = expert_linear(x, "up", self.expert_width, self.width)
        inner = ops.activate(gate, self.activation) * up
        return ops.mix(expert_linear(inner, "down", self.width, self.expert_width), routing)


class Hub(qwen3.Hub):
    model_type = "qwen3_moe"
    defaults = qwen3.Hub.defaults | {
        "head_dim": None,
        "intermediate_size": 6144,
        "num_experts_per_tok": 8,
        "num_key_value_heads": 4,
    }
    counts = qwen3.Hub.counts | {
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
    }
    layer_names = qwen3.Hub.layer_names | {
        "mlp.gate": "ffn_gate_inp",
        "mlp.experts.0.gate_proj": "ffn_gate.0",
        "mlp.experts.0.up_proj": "ffn_up.0",
        "mlp.experts.0.down_proj": "ffn_down.0",
        "mlp.experts.gate_up_proj": "ffn_gate_up_exps.weight",
        "mlp.experts.down_proj": "ffn_down_exps.weight",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        config = config.over({"num_experts": config.get("num_local_experts")})
        renormalize = config.flag("norm_topk_prob", False)
        return super().settings(config) | {"expert_weights_norm": renormalize}

    def config(self, model: Decoder) -> dict[str, Any]:
        return super().config(model) | {
            "norm_topk_prob": model.settings.flag("expert_weights_norm", True),
            "mlp_only_layers": [i for i in range(model.layers) if is_dense(model.weights.layer(i))],
        }

    def slides(self, config: Settings) -> list[bool]:
        return [True] * self.layers(config)


def is_dense(layer: Parameters) -> bool:
    return layer.has("ffn_gate.weight")
