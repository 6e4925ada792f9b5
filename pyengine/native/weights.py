"""A matrix's bytes, checked and laid out as the kernels read them."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Kernel, Weights, require
from pyengine.native.kernels import WEIGHT_TYPES, WeightType, decode_blocks


class Matrix(NamedTuple):
    data: NDArray[np.uint8]
    grid: NDArray[np.uint16]
    columns: int
    row_bytes: int


def weight_format(weights: Weights) -> WeightType:
    if weights.dtype not in WEIGHT_TYPES:
        raise UnsupportedModelError(
            f"{weights.name} has type {weights.dtype}. Supported: {', '.join(WEIGHT_TYPES)}."
        )
    return WEIGHT_TYPES[weights.dtype]


def is_quantized(weights: Weights) -> bool:
    return weight_format(weights).input_quantizer == Kernel.QUANTIZE


def stored_columns(weights: Weights) -> int:
    """The columns that the kernel reads: whole blocks, for which odd float rows are padded."""
    kind = weight_format(weights)
    columns = weights.shape[1]
    missing = -columns % kind.block_values
    require(not (missing and is_quantized(weights)), f"rows of {weights.name} end inside a block")
    return columns + missing


def stored_bytes(weights: Weights) -> int:
    kind = weight_format(weights)
    return weights.shape[0] * weights.shape[1] * kind.block_bytes // kind.block_values


def copied_bytes(weights: Weights) -> int:
    """The private memory that `bind` takes: none, unless it must pad the rows."""
    columns = stored_columns(weights)
    return 0 if columns == weights.shape[1] else stored_bytes(weights) // weights.shape[1] * columns


def bind(weights: Weights) -> Matrix:
    kind = weight_format(weights)
    data = weights.data
    columns = stored_columns(weights)
    require(data.nbytes == stored_bytes(weights), f"{weights.name} has {data.nbytes} bytes")
    row_bytes = columns // kind.block_values * kind.block_bytes
    if columns != weights.shape[1]:
        rows = data.reshape(weights.shape[0], -1)
        data = np.pad(rows, ((0, 0), (0, row_bytes - rows.shape[1])))
    return Matrix(data, _grid(weights.dtype), columns, row_bytes)


def decoded(weights: Weights) -> NDArray[np.float32]:
    """The values of quantized weights, flat. They equal the gguf package's, which is slower."""
    return decode_blocks(weights.dtype, weights.data, _grid(weights.dtype))


@cache
def _grid(dtype: str) -> NDArray[np.uint16]:
    """The codebook of a format that has one, as csrc/formats/grids.h describes it."""
    if not dtype.startswith(("IQ1", "IQ2", "IQ3")):
        return np.zeros(0, np.uint16)
    import gguf

    source = getattr(gguf.quants, dtype)
    source.init_grid()
    magnitudes = np.resize(source.grid_map, 8)
    levels = np.concatenate([64 + magnitudes, 64 - magnitudes])
    ranks = np.searchsorted(source.grid_map, source.grid.reshape(source.grid_shape))
    places = [0, 8, 2, 10, 4, 12, 6, 14] if ranks.shape[1] == 8 else [0, 8, 4, 12]
    entries = (ranks << places).sum(axis=1, dtype=np.uint16)
    return np.concatenate([levels.astype(np.uint8).view(np.uint16), entries])
