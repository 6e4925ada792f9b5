"""A gated convolution over the last few tokens, in place of attention."""

import re

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_TAPS
from pyengine.architectures.translation import Keys, Translation
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value

TAPS = re.compile(r"conv(1d)?\.weight$")


def short_convolution(x: Value, scope: Scope) -> Value:
    width = x.width
    length = scope.settings.count("shortconv.l_cache", most=MAX_TAPS)
    taps = scope.floats("shortconv.conv.weight", width, length)
    projected = scope.linear(x, "shortconv.in_proj", 3 * width)
    gate_in, gate_out, x = projected.split(width, width, width)
    mixed = scope.biased(ops.convolve(gate_in * x, taps), "shortconv.conv")
    return scope.linear(gate_out * mixed, "shortconv.out_proj", width)


def imported_taps(tensor: Tensor) -> Tensor:
    """The hub gives a convolution's taps a middle axis of length 1."""
    has_axis = tensor.shape[1:-1] == (1,) and TAPS.search(tensor.name)
    return tensor.reshaped(tensor.shape[0], tensor.shape[2]) if has_axis else tensor


def exported_taps(tensor: Tensor) -> Tensor:
    if TAPS.search(tensor.name):
        return tensor.reshaped(tensor.shape[0], 1, tensor.shape[1])
    return tensor


def _to_hub(model: Scope) -> Keys:
    return {"conv_bias": any(block.has("shortconv.conv.bias") for block in model.blocks())}


TRANSLATION = Translation(
    counts={"conv_L_cache": "shortconv.l_cache"},
    block_names={
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
    },
    to_hub=_to_hub,
    imported=imported_taps,
    exported=exported_taps,
)
