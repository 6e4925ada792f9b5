"""Lazy rearrangements of tensors. Nothing is computed until the bytes are asked for."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints import DTYPES, Tensor
from pyengine.native.graph import Floats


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
