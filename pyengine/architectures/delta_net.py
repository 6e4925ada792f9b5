"""A layer that runs the gated delta rule in place of attention, over a state of fixed size."""

from typing import Any

import numpy as np

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import MAX_TAPS, Settings
from pyengine.architectures.tensors import Order, mapped
from pyengine.architectures.translation import Translation
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value, require
from pyengine.native.kernels import MAX_HEAD_SIZE


class DeltaNetDecoder(Decoder):
    """A family's `block` says which layers are a `delta_net`."""

    def configure(self) -> None:
        count = self.settings.count
        self.key_size = count("ssm.state_size", most=MAX_HEAD_SIZE)
        self.value_heads, self.value_width = count("ssm.time_step_rank"), count("ssm.inner_size")
        self.delta_heads = count("ssm.group_count", most=self.value_heads)
        self.key_width = self.delta_heads * self.key_size
        require(self.key_width <= 2 * self.value_width, "the delta rule's keys dwarf its values")

    def delta_net(self, x: Value, layer: Parameters) -> Value:
        heads, widths = self.value_heads, (self.key_width, self.key_width, self.value_width)
        length = self.settings.count("ssm.conv_kernel", most=MAX_TAPS)
        inputs = layer.linear(x, "attn_qkv", sum(widths))
        gate = layer.linear(x, "attn_gate", self.value_width)
        alpha, beta = layer.linear(x, "ssm_alpha", heads), layer.linear(x, "ssm_beta", heads)

        inputs = ops.convolve(inputs, layer.floats("ssm_conv1d.weight", inputs.width, length))
        queries, keys, values = ops.activate(inputs, "silu").split(*widths)
        step = ops.activate(alpha + layer.floats("ssm_dt.bias", heads), "softplus")
        mixed = ops.delta_rule(
            self.with_length(queries, self.key_size**-0.5),
            self.with_length(keys, 1.0),
            values,
            decay=ops.activate(step * layer.floats("ssm_a", heads), "exp"),
            rate=ops.activate(beta, "sigmoid"),
            key_size=self.key_size,
            sharing="neighbours" if self.hub_order else "cyclic",
        )
        mixed = self.norm(mixed, layer, "ssm_norm", self.value_width // heads)
        return layer.linear(mixed * ops.activate(gate, "silu"), "ssm_out", self.width)

    def with_length(self, x: Value, length: float) -> Value:
        """Scale each head to a Euclidean length."""
        size = self.key_size
        return ops.rms_norm(x, np.full(size, length * size**-0.5, np.float32), 1e-6 / size)

    def gguf_order(self, name: str) -> Order | None:
        """Value heads that share a key head are neighbours on the hub, and dealt out in GGUF."""
        if self.value_heads == self.delta_heads or not name.startswith("blk."):
            return None
        heads = np.arange(self.value_heads).reshape(self.delta_heads, -1).T.ravel()
        values = np.arange(self.value_width).reshape(self.value_heads, -1)[heads].ravel()
        channels = np.concatenate([np.arange(2 * self.key_width), 2 * self.key_width + values])
        orders = dict.fromkeys(["ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"], Order(heads))
        orders |= dict.fromkeys(["attn_qkv", "ssm_conv1d"], Order(channels))
        orders |= {"attn_gate": Order(values), "ssm_out": Order(values, axis=1)}
        return orders.get(name.split(".")[2])


class DeltaNetTranslation(Translation):
    counts = Translation.counts | {
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "ssm.group_count": "linear_num_key_heads",
        "ssm.state_size": "linear_key_head_dim",
        "ssm.time_step_rank": "linear_num_value_heads",
    }
    layer_names = Translation.layer_names | {
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        heads, size = config.count("linear_num_value_heads"), config.count("linear_value_head_dim")
        return super().settings(config) | {"ssm.inner_size": heads * size}

    def config(self, model: Decoder) -> dict[str, Any]:
        count = model.settings.count
        size = count("ssm.inner_size") // count("ssm.time_step_rank")
        return super().config(model) | {"linear_value_head_dim": size}

    def imported(self, tensor: Tensor) -> Tensor:
        if tensor.name.endswith("ssm_a"):
            return mapped(tensor, lambda logarithm: -np.exp(logarithm))
        return tensor if "ssm_norm" in tensor.name else super().imported(tensor)

    def exported(self, tensor: Tensor) -> Tensor:
        if tensor.name.endswith("ssm_a"):
            return mapped(tensor, lambda a: np.log(-a))
        return tensor if "ssm_norm" in tensor.name else super().exported(tensor)
