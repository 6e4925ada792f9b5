"""Whether two forward passes over the same tensors compute the same."""

from __future__ import annotations

from bisect import bisect_left

import numpy as np

from pyengine.native.graph import Kernel, Operation, Value
from pyengine.native.schedule import operations_behind

# What a user would call the settings that these kernels take.
SUBJECTS = {
    Kernel.ATTEND: "attention scale or cap",
    Kernel.WRITE_KV: "sliding window",
    Kernel.ROTATION: "rope",
    Kernel.ROPE_ADJACENT: "rope",
    Kernel.ROPE_HALVES: "rope",
    Kernel.SCALE: "constant factors",
    **dict.fromkeys(
        [Kernel.GELU, Kernel.GELU_TANH, Kernel.RELU_SQUARED, Kernel.SILU], "activation"
    ),
}


def first_difference(ours: Value, theirs: Value) -> str | None:
    """What the first operation that differs is about, or None if none does."""
    first, second = operations_behind([ours], set()), operations_behind([theirs], set())
    for one, other in zip(first, second, strict=False):
        if _form(one, first) != _form(other, second) or not _same_numbers(one, other):
            return SUBJECTS.get(one.kernel) or SUBJECTS.get(other.kernel, "layers")
    return None if len(first) == len(second) else "head"


def _form(operation: Operation, order: list[Operation]) -> tuple[object, ...]:
    def place(value: Value) -> tuple[int, int, int]:
        index = bisect_left(order, value.operation.serial, key=lambda each: each.serial)
        return index, value.offset, value.width

    weights = [each.name for each in operation.weights]
    inputs = [place(each) if isinstance(each, Value) else each.size for each in operation.inputs]
    return operation.kernel, operation.width, operation.sizes, weights, inputs


def _same_numbers(one: Operation, other: Operation) -> bool:
    """GGUF's settings are float32, and a pair that rope leaves alone has a frequency near 0."""
    ours, theirs = (
        np.concatenate([each.factors, *(x for x in each.inputs if not isinstance(x, Value))])
        for each in (one, other)
    )
    return np.allclose(ours, theirs, rtol=1e-5, atol=1e-20, equal_nan=True)
