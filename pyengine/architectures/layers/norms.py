"""RMSNorm and LayerNorm. Each takes the name of its gains."""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from pyengine.architectures.layers.heads import head_size
from pyengine.architectures.scope import Scope
from pyengine.architectures.tensors import mapped
from pyengine.architectures.translation import Translation
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value

Norm: TypeAlias = Callable[[Value, Scope, str], Value]

RMS_EPS = "attention.layer_norm_rms_epsilon"
LAYER_EPS = "attention.layer_norm_epsilon"


def rms_norm(x: Value, scope: Scope, name: str, size: int | None = None) -> Value:
    """Over each run of `size` values, or over the whole row."""
    gain = scope.floats(f"{name}.weight", size or x.width)
    return ops.rms_norm(x, gain, scope.settings.number(RMS_EPS))


def head_rms_norm(x: Value, scope: Scope, name: str) -> Value:
    return rms_norm(x, scope, name, head_size(scope))


def layer_norm(x: Value, scope: Scope, name: str) -> Value:
    gain = scope.floats(f"{name}.weight", x.width)
    bias = scope.floats(f"{name}.bias", x.width)
    return ops.layer_norm(x, gain, scope.settings.number(LAYER_EPS)) + bias


def no_norm(x: Value, scope: Scope, name: str) -> Value:
    return x


def _add_to_gains(offset: float, tensor: Tensor) -> Tensor:
    # The delta rule's norm has plain gains, even in a model whose other norms do not.
    is_gain = tensor.name.endswith("norm.weight") and "ssm_norm" not in tensor.name
    return mapped(tensor, lambda gain: gain + offset) if is_gain else tensor


RMS_NORM = Translation(numbers={"rms_norm_eps": RMS_EPS})
LAYER_NORM = Translation(numbers={"layer_norm_eps": LAYER_EPS})
# For a family whose gains lie around 0 on the hub, and get their 1 in the forward pass.
GAINS_AROUND_ZERO = Translation(
    imported=partial(_add_to_gains, 1.0), exported=partial(_add_to_gains, -1.0)
)
