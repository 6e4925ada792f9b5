"""The gated delta rule, in place of attention, over a state of fixed size."""

from typing import NamedTuple

import numpy as np

from pyengine.architectures.layers.convolution import exported_taps, imported_taps
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_TAPS, Settings
from pyengine.architectures.tensors import Order, mapped
from pyengine.architectures.translation import Keys, Translation
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value, require
from pyengine.native.kernels import MAX_HEAD_SIZE


class Sizes(NamedTuple):
    key_heads: int
    key_size: int
    value_heads: int
    value_width: int

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size


def delta_net(x: Value, scope: Scope) -> Value:
    sizes = scope.shared(_sizes)
    heads = sizes.value_heads
    widths = (sizes.key_width, sizes.key_width, sizes.value_width)
    inputs = scope.linear(x, "attn_qkv", sum(widths))
    gate = scope.linear(x, "attn_gate", sizes.value_width)
    alpha = scope.linear(x, "ssm_alpha", heads)
    beta = scope.linear(x, "ssm_beta", heads)

    length = scope.settings.count("ssm.conv_kernel", most=MAX_TAPS)
    inputs = ops.convolve(inputs, scope.floats("ssm_conv1d.weight", inputs.width, length))
    queries, keys, values = ops.activate(inputs, "silu").split(*widths)
    step = ops.activate(alpha + scope.floats("ssm_dt.bias", heads), "softplus")
    mixed = ops.delta_rule(
        _l2_norm(queries, sizes.key_size, length=sizes.key_size**-0.5),
        _l2_norm(keys, sizes.key_size, length=1.0),
        values,
        decay=ops.activate(step * scope.floats("ssm_a", heads), "exp"),
        rate=ops.activate(beta, "sigmoid"),
        key_size=sizes.key_size,
        sharing="neighbours" if scope.hub_order else "cyclic",
    )
    mixed = rms_norm(mixed, scope, "ssm_norm", sizes.value_width // heads)
    return scope.linear(mixed * ops.activate(gate, "silu"), "ssm_out", x.width)


def _l2_norm(x: Value, size: int, length: float) -> Value:
    """Scale each head of `size` values to this Euclidean length."""
    return ops.rms_norm(x, np.full(size, length * size**-0.5, np.float32), 1e-6 / size)


def _sizes(model: Scope) -> Sizes:
    count = model.settings.count
    value_heads = count("ssm.time_step_rank")
    sizes = Sizes(
        key_heads=count("ssm.group_count", most=value_heads),
        key_size=count("ssm.state_size", most=MAX_HEAD_SIZE),
        value_heads=value_heads,
        value_width=count("ssm.inner_size"),
    )
    require(sizes.key_width <= 2 * sizes.value_width, "the delta rule's keys dwarf its values")
    return sizes


def _order(model: Scope, name: str) -> Order | None:
    """Value heads that share a key head are neighbours on the hub, and dealt out in GGUF."""
    sizes = model.shared(_sizes)
    if sizes.value_heads == sizes.key_heads or not name.startswith("blk."):
        return None
    heads = np.arange(sizes.value_heads).reshape(sizes.key_heads, -1).T.ravel()
    values = np.arange(sizes.value_width).reshape(sizes.value_heads, -1)[heads].ravel()
    channels = np.concatenate([np.arange(2 * sizes.key_width), 2 * sizes.key_width + values])
    orders = dict.fromkeys(["ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta"], Order(heads))
    orders |= dict.fromkeys(["attn_qkv", "ssm_conv1d"], Order(channels))
    orders |= {"attn_gate": Order(values), "ssm_out": Order(values, axis=1)}
    return orders.get(name.split(".")[2])


def _to_gguf(config: Settings) -> Keys:
    width = config.count("linear_num_value_heads") * config.count("linear_value_head_dim")
    return {"ssm.inner_size": width}


def _to_hub(model: Scope) -> Keys:
    sizes = model.shared(_sizes)
    return {"linear_value_head_dim": sizes.value_width // sizes.value_heads}


def _imported(tensor: Tensor) -> Tensor:
    if tensor.name.endswith("ssm_a"):
        return mapped(tensor, lambda logarithm: -np.exp(logarithm))
    return imported_taps(tensor)


def _exported(tensor: Tensor) -> Tensor:
    if tensor.name.endswith("ssm_a"):
        return mapped(tensor, lambda a: np.log(-a))
    return exported_taps(tensor)


TRANSLATION = Translation(
    counts={
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_num_key_heads": "ssm.group_count",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_value_heads": "ssm.time_step_rank",
    },
    block_names={
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.dt_bias": "ssm_dt.bias",
        "linear_attn.A_log": "ssm_a",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    },
    to_gguf=_to_gguf,
    to_hub=_to_hub,
    imported=_imported,
    exported=_exported,
    order=_order,
)
