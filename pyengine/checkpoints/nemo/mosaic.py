"""A tensor that is stored as a grid of pieces: shards, chunks, or one slice for each rank."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints.dtypes import DTYPES
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import ModelFileError

Pieces = dict[tuple[int, ...], Tensor]  # by the index of each one's first value


class Mosaic(Tensor):
    """Indexing reads only the pieces concerned: one layer of a stack can stay in the map."""

    def __init__(self, name: str, dtype: str, shape: tuple[int, ...], pieces: Pieces) -> None:
        super().__init__(name, dtype, shape, lambda: assemble(dtype, shape, pieces))
        self._pieces = pieces

    def __getitem__(self, rows: int | slice) -> Tensor:
        chosen = range(self.shape[0])[rows]
        if isinstance(chosen, int):
            pieces = {
                corner[1:]: piece[chosen - corner[0]]
                for corner, piece in self._pieces.items()
                if 0 <= chosen - corner[0] < piece.shape[0]
            }
            return tiled(self.name, self.dtype, self.shape[1:], pieces)
        if chosen.step != 1 or not chosen:
            return super().__getitem__(rows)
        pieces = {
            (max(0, top - chosen.start), *rest): piece[
                max(0, chosen.start - top) : chosen.stop - top
            ]
            for (top, *rest), piece in self._pieces.items()
            if top < chosen.stop and chosen.start < top + piece.shape[0]
        }
        return tiled(self.name, self.dtype, (len(chosen), *self.shape[1:]), pieces)

    def renamed(self, name: str) -> Tensor:
        return Mosaic(name, self.dtype, self.shape, self._pieces)


def tiled(name: str, dtype: str, shape: tuple[int, ...], pieces: Pieces) -> Tensor:
    """The tensor that `pieces` make up. They must cover it exactly once."""
    pieces = {corner: piece for corner, piece in pieces.items() if piece.size}
    alike = all(
        piece.dtype == dtype and len(corner) == len(piece.shape) == len(shape)
        for corner, piece in pieces.items()
    )
    if not alike or (all(shape) and not is_grid(shape, pieces)):
        raise ModelFileError(
            f"The pieces of tensor {name} do not make up {dtype} {shape}: some are missing or "
            "belong to another model. Download or copy it again."
        )
    if len(pieces) == 1:
        return next(iter(pieces.values())).renamed(name)
    return Mosaic(name, dtype, shape, pieces)


def joined(name: str, parts: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenate lazily."""
    first = parts[0].shape
    edges = list(itertools.accumulate((part.shape[axis] for part in parts), initial=0))
    corners = [(*[0] * axis, edge, *[0] * (len(first) - axis - 1)) for edge in edges[:-1]]
    shape = (*first[:axis], edges[-1], *first[axis + 1 :])
    return tiled(name, parts[0].dtype, shape, dict(zip(corners, parts, strict=True)))


def is_grid(shape: tuple[int, ...], pieces: Pieces) -> bool:
    cells = 1
    for axis, size in enumerate(shape):
        spans = sorted({(at[axis], at[axis] + piece.shape[axis]) for at, piece in pieces.items()})
        if [*(start for start, _ in spans), size] != [0, *(stop for _, stop in spans)]:
            return False
        cells *= len(spans)
    return cells == len(pieces)


def assemble(dtype: str, shape: tuple[int, ...], pieces: Pieces) -> NDArray[Any]:
    whole = np.empty(shape, f"u{DTYPES[dtype].block_bytes}")
    for corner, piece in pieces.items():
        place = (slice(at, at + size) for at, size in zip(corner, piece.shape, strict=True))
        whole[tuple(place)] = piece.items()
        piece.verify()
    return whole
