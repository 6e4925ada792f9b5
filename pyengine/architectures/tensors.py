"""Lazy rearrangements of tensors. Nothing is computed until the bytes are asked for."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints import DTYPES, Tensor
from pyengine.native.graph import Floats

ONE_EXPERT = re.compile(r"(blk\.\d+\.ffn_[a-z]+)\.(\d+)\.weight")
ALL_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(\w+)_exps\.weight")


class Order(NamedTuple):
    """A permutation: place i along `axis` takes what was at `sources[i]`."""

    sources: NDArray[np.integer]
    axis: int = 0

    def inverse(self) -> Order:
        return Order(np.argsort(self.sources), self.axis)


def computed(name: str, shape: Sequence[int], compute: Callable[[], Floats]) -> Tensor:
    return Tensor(name, "F32", shape, lambda: compute().astype(np.float32, copy=False))


def mapped(tensor: Tensor, function: Callable[[Floats], Floats]) -> Tensor:
    return computed(tensor.name, tensor.shape, lambda: function(tensor.floats()))


def reordered(tensor: Tensor, order: Order | None) -> Tensor:
    """Rows and whole blocks move as bytes. A tensor whose blocks would break becomes floats."""
    if order is None:
        return tensor
    sources, axis = order
    block = DTYPES[tensor.dtype].block_values if axis == len(tensor.shape) - 1 else 1
    moves = sources[::block] // block
    if not np.array_equal(sources.reshape(-1, block), block * moves[:, None] + np.arange(block)):
        return mapped(tensor, lambda values: values.take(sources, axis))
    runs = (*tensor.shape[:axis], len(moves), -1)
    return Tensor(
        tensor.name, tensor.dtype, tensor.shape, lambda: tensor.data.reshape(runs).take(moves, axis)
    )


def with_experts_apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Replace each stack of experts by views of its matrices."""
    result = {}
    for name, tensor in tensors.items():
        if not (match := ALL_EXPERTS.fullmatch(name)):
            result[name] = tensor
            continue
        roles = match[2].split("_")  # "gate_up" holds two matrices, one above the other
        rows = tensor.shape[1] // len(roles)
        for expert in range(tensor.shape[0]):
            for i, role in enumerate(roles):
                own = f"{match[1]}{role}.{expert}.weight"
                result[own] = tensor[expert][i * rows : (i + 1) * rows].renamed(own)
    return result


def with_experts_stacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    result: dict[str, Tensor] = {}
    stacks: dict[str, dict[int, Tensor]] = {}
    for name, tensor in tensors.items():
        if match := ONE_EXPERT.fullmatch(name):
            name = f"{match[1]}_exps.weight"
            stacks.setdefault(name, {})[int(match[2])] = tensor
        result[name] = tensor  # a stack takes the place of its first expert
    for name, experts in stacks.items():
        result[name] = _stacked(name, [experts[i] for i in sorted(experts)])
    return result


def _stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    shape = (len(parts), *parts[0].shape)
    return Tensor(name, parts[0].dtype, shape, lambda: np.stack([part.data for part in parts]))
