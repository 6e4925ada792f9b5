"""Checks on where a file's index says that its tensors lie."""

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints.dtypes import DTYPES, byte_size
from pyengine.checkpoints.files import Region
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import ModelFileError, UnsupportedModelError

PROBED_BYTES = 4096
MOST_STAND_IN_BYTES = 2**20
BF16_ONE = np.array([0x3F80], np.uint16)
MOST_PADDING_ROWS = 1024
VOCABULARY_MATRIX = re.compile(r"emb|wte|lm_head|^output\.|output_layer")


class Entry(NamedTuple):
    """A tensor as a file's index lists it."""

    offset: int
    name: str
    dtype: str
    shape: tuple[int, ...]


def stand_ins(source: str, entries: Iterable[Entry]) -> dict[str, Tensor]:
    """Tensors with made-up values: enough to check and size a model that is not here yet."""

    def stand_in(name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        def load() -> NDArray[Any]:
            size = byte_size(dtype, shape)
            if DTYPES[dtype].block_values > 1 or size > MOST_STAND_IN_BYTES:
                return np.zeros(size, np.uint8)  # which takes no memory until it is written
            one = BF16_ONE if dtype == "BF16" else np.ones(1, DTYPES[dtype].numpy)
            return np.repeat(one, size // one.itemsize).view(np.uint8)

        return Tensor(name, dtype, shape, load, mapped=True)

    return by_name(source, (stand_in(name, dtype, shape) for _, name, dtype, shape in entries))


def place_tensors(region: Region, entries: Iterable[Entry]) -> dict[str, Tensor]:
    """Map the entries, in the file's order. They must not overlap."""
    # From the last tensor back, so that a cut file's error names the size it should have.
    placed = [
        (offset, region.tensor(name, dtype, shape, offset))
        for offset, name, dtype, shape in sorted(entries, reverse=True)
    ]
    placed.reverse()
    filled = [(start, start + tensor.nbytes, tensor) for start, tensor in placed if tensor.nbytes]
    for (_, end, tensor), (start, _, following) in itertools.pairwise(filled):
        if end > start:
            raise region.damaged(f"tensors {tensor.name} and {following.name} overlap")
    return by_name(region.name, (tensor for _, tensor in placed))


def by_name(source: str, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise ModelFileError(f"{source} holds two tensors named {tensor.name}.")
    return named


def refuse_types(source: str, unknown: dict[str, object]) -> None:
    """Name every type in `unknown`, a map from tensor to type, with the tensors that have it."""
    if not unknown:
        return
    users: dict[str, list[str]] = {}
    for name, dtype in unknown.items():
        users.setdefault(str(dtype), []).append(name)
    listed = "; ".join(
        f"{dtype} ({', '.join(names[:3])}{f' and {len(names) - 3} more' if names[3:] else ''})"
        for dtype, names in users.items()
    )
    raise UnsupportedModelError(
        f"{source} has tensors of unsupported types: {listed}. Use another file of this model."
    )


def refuse_unfilled(
    region: Region, tensors: Iterable[Tensor], may_be_zero: Callable[[Tensor], bool]
) -> None:
    """Catch a download that was preallocated and abandoned, from the zeros that end `region`."""
    # Most files end in something other than zeros. A zip archive always does: its directory.
    if region.array()[-32:].any():
        return
    inside = (tensor for tensor in tensors if tensor.mapped and tensor.size)
    for tensor in sorted(inside, key=lambda tensor: -tensor.data.ctypes.data):
        probed = PROBED_BYTES
        if len(tensor.shape) == 2 and VOCABULARY_MATRIX.search(tensor.name):
            rows = tensor.shape[0]  # the last of which may be padding, and rightly zero
            probed += min(MOST_PADDING_ROWS, rows // 4) * (tensor.nbytes // rows)
        if tensor.data[-probed:].any():
            return
        if not may_be_zero(tensor):
            raise ModelFileError(
                f"{region.name} is incomplete: it has only zeros from tensor {tensor.name} on, "
                "like a download that was never finished. Download or copy it again."
            )


def is_no_weight_matrix(tensor: Tensor) -> bool:
    """Vectors, and half of a fresh adapter, start out as zeros."""
    return sum(size > 1 for size in tensor.shape) < 2 or "lora_" in tensor.name
