"""Megatron's two sharded forms of weights: zarr, and torch.distributed.checkpoint."""

import itertools
import math
import re
import tarfile
from collections.abc import Mapping
from typing import Any

import numpy as np

from pyengine.checkpoints.archives import refuse_expansion
from pyengine.checkpoints.dtypes import BY_NUMPY_NAME, DTYPES, byte_size
from pyengine.checkpoints.files import Region, json_object, naturals, parsing
from pyengine.checkpoints.layout import is_no_weight_matrix, refuse_types, refuse_unfilled
from pyengine.checkpoints.mosaic import Pieces, tiled
from pyengine.checkpoints.pickles import read_pickle
from pyengine.checkpoints.tensor import Tensor
from pyengine.checkpoints.torch_reader import DTYPE_NAME, read_saved
from pyengine.errors import ModelFileError, UnsupportedModelError

ALLOWED = re.compile(
    r"torch\.distributed\.checkpoint\.(metadata|filesystem|planner)\.\w+"
    rf"|torch\.Size|torch\.serialization\._get_layout|{DTYPE_NAME}"
    r"|collections\.OrderedDict|pathlib\.(_local\.)?(Posix|Windows)Path"
)
ZARR_TYPES = {np.dtype(type_.numpy).str: name for name, type_ in DTYPES.items() if type_.numpy} | {
    "bfloat16": "BF16"
}
MOST_CHUNKS = 2**16  # of one tensor


def read_sharded(source: str, members: Mapping[str, Region]) -> dict[str, Tensor]:
    """`members` are the files of the weights' folder."""
    if ".metadata" in members:
        with parsing(members[".metadata"].name):
            return read_torch_dist(source, members)
    if "metadata.json" in members:
        backend = json_object(source, bytes(members["metadata.json"].view())).get("sharded_backend")
        if backend == "torch_dist":
            raise lacking(source, ".metadata")
        if backend != "zarr":
            raise UnsupportedModelError(
                f"{source} is sharded by {backend}, not zarr or torch_dist."
            )
    names = [name.removesuffix("/.zarray") for name in members if name.endswith("/.zarray")]
    return {name: read_zarr(source, name, members) for name in names if "_extra_state" not in name}


def read_zarr(source: str, name: str, members: Mapping[str, Region]) -> Tensor:
    description = members[f"{name}/.zarray"]
    array = json_object(description.name, bytes(description.view()))
    with parsing(description.name):
        dtype = zarr_dtype(source, name, array)
        shape, chunk = naturals(array["shape"]), naturals(array["chunks"])
        axes = [range(0, size, step) for size, step in zip(shape, chunk, strict=True)]
        if math.prod(map(len, axes)) > MOST_CHUNKS:
            raise ValueError(f"it claims more than {MOST_CHUNKS:,} chunks")
        pieces: Pieces = {}
        stored_bytes = 0
        for corner in itertools.product(*axes):
            index = [str(at // step) for at, step in zip(corner, chunk, strict=True)] or ["0"]
            path = f"{name}/{array.get('dimension_separator', '.').join(index)}"
            room = [size - at for size, at in zip(shape, corner, strict=True)]
            if path in members:
                piece = read_chunk(members[path], name, dtype, chunk, room)
                stored_bytes += members[path].size
            elif array["fill_value"] == 0:  # zarr leaves such chunks out
                piece = Tensor(name, dtype, chunk, lambda: np.zeros(byte_size(dtype, chunk), "u1"))
                piece = cropped(piece, room)
            else:
                raise lacking(source, path)
            pieces[corner] = piece
    full_bytes = len(pieces) * byte_size(dtype, chunk)
    refuse_expansion(f"Tensor {name} of {source}", stored_bytes, full_bytes)
    return tiled(name, dtype, shape, pieces)


def zarr_dtype(source: str, name: str, array: dict[str, Any]) -> str:
    if array.get("compressor") or array.get("filters") or array["order"] != "C":
        raise UnsupportedModelError(
            f"Tensor {name} of {source} is compressed, filtered or in Fortran order, unlike "
            "those that Megatron writes. Save it without."
        )
    if array["dtype"] not in ZARR_TYPES:
        refuse_types(source, {name: array["dtype"]})
    return ZARR_TYPES[array["dtype"]]


def read_chunk(
    stored: Region, name: str, dtype: str, shape: tuple[int, ...], room: list[int]
) -> Tensor:
    if stored.size > byte_size(dtype, shape):
        raise stored.damaged(f"it is larger than a chunk of {dtype} {shape}")
    chunk = cropped(stored.tensor(name, dtype, shape, 0), room)
    if stored.file.size - stored.start - stored.size <= 2 * tarfile.RECORDSIZE:  # it ends its file
        refuse_unfilled(stored, [chunk], is_no_weight_matrix)
    return chunk


def cropped(chunk: Tensor, room: list[int]) -> Tensor:
    """The chunks at an array's far edges are stored at full size."""
    shape = tuple(map(min, chunk.shape, room))
    if shape == chunk.shape:
        return chunk
    return Tensor(chunk.name, chunk.dtype, shape, lambda: chunk.items()[tuple(map(slice, shape))])


def read_torch_dist(source: str, members: Mapping[str, Region]) -> dict[str, Tensor]:
    metadata = read_pickle(members[".metadata"], ALLOWED)[0].state
    described: dict[str, Any] = {
        name: entry.state
        for name, entry in metadata["state_dict_metadata"].items()
        if entry.name.endswith(".TensorStorageMetadata") and "_extra_state" not in name
    }
    pieces: dict[str, Pieces] = {name: {} for name in described}
    for chunk, stored in metadata["storage_data"].items():
        name, place = chunk.state["fqn"], stored.state
        if name not in described:
            continue
        if place["relative_path"] not in members:
            raise lacking(source, place["relative_path"])
        if place.get("transform_descriptors"):
            raise UnsupportedModelError(
                f"Tensor {name} of {source} is compressed. Save it without."
            )
        offset, length = naturals((place["offset"], place["length"]))
        saved = members[place["relative_path"]].part(offset, length, f"tensor {name}")
        (piece,) = read_saved(saved)[1].values()
        pieces[name][naturals(chunk.state["offset"])] = piece
    return {
        name: tiled(
            name, stated_dtype(entry["properties"].state), naturals(entry["size"]), pieces[name]
        )
        for name, entry in described.items()
    }


def stated_dtype(properties: Any) -> str:
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    return BY_NUMPY_NAME[dtype.name.removeprefix("torch.")]


def lacking(source: str, member: str) -> ModelFileError:
    return ModelFileError(f"{source} is incomplete: its weights lack {member}. Copy it again.")
