"""Megatron's two sharded forms of weights: zarr, and torch.distributed.checkpoint."""

import math
import re
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pyengine.checkpoints.archives import refuse_expansion
from pyengine.checkpoints.dtypes import BY_NUMPY_NAME, DTYPES, byte_size
from pyengine.checkpoints.files import Region, json_object, naturals, parsing
from pyengine.checkpoints.layout import is_no_weight_matrix, refuse_types, refuse_unfilled
from pyengine.checkpoints.nemo.mosaic import Pieces, tiled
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
MOST_OMITTED_CHUNKS = 2**16  # of all tensors together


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
    reader = ZarrReader(source, members)
    return {name: reader.tensor(name) for name in names if "_extra_state" not in name}


class ZarrReader:
    """Zarr may omit chunks of zeros. They cost the file nothing, so all of them are counted."""

    def __init__(self, source: str, members: Mapping[str, Region]) -> None:
        self.source = source
        self.members = members
        self.stored_bytes = sum(member.size for member in members.values())
        self.omitted_chunks = self.omitted_bytes = 0

    def tensor(self, name: str) -> Tensor:
        description = self.members[f"{name}/.zarray"]
        array = json_object(description.name, bytes(description.view()))
        pieces: Pieces = {}
        with parsing(description.name):
            dtype = zarr_dtype(self.source, name, array)
            shape = naturals(array["shape"])
            chunk = naturals(array["chunks"])
            separator = array.get("dimension_separator", ".")
            if separator not in (".", "/"):
                raise ValueError("its dimension_separator is neither a dot nor a slash")
            for index in chunk_indexes(shape, chunk):
                path = f"{name}/{separator.join(map(str, index)) or 0}"
                corner = tuple(at * step for at, step in zip(index, chunk, strict=True))
                room = [size - at for size, at in zip(shape, corner, strict=True)]
                if path in self.members:
                    pieces[corner] = read_chunk(self.members[path], name, dtype, chunk, room)
                elif array["fill_value"] == 0:
                    pieces[corner] = cropped(self.zeros(name, dtype, chunk), room)
                else:
                    raise lacking(self.source, path)
        return tiled(name, dtype, shape, pieces)

    def zeros(self, name: str, dtype: str, shape: tuple[int, ...]) -> Tensor:
        size = byte_size(dtype, shape)
        self.omitted_chunks += 1
        self.omitted_bytes += size
        if self.omitted_chunks > MOST_OMITTED_CHUNKS:
            raise ValueError(f"more than {MOST_OMITTED_CHUNKS:,} chunks are left out")
        refuse_expansion(f"Tensor {name} of {self.source}", self.stored_bytes, self.omitted_bytes)
        return Tensor(name, dtype, shape, lambda: np.zeros(size, "u1"))


def chunk_indexes(shape: tuple[int, ...], chunk: tuple[int, ...]) -> Iterator[list[int]]:
    """`itertools.product` would first list each axis, however long the file says it is."""
    counts = [-(-size // step) for size, step in zip(shape, chunk, strict=True)]
    strides = [math.prod(counts[axis + 1 :]) for axis in range(len(counts))]
    for number in range(math.prod(counts)):
        yield [number // stride % count for stride, count in zip(strides, counts, strict=True)]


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
    bytes_after = stored.file.size - stored.start - stored.size
    if bytes_after <= 2 * tarfile.RECORDSIZE:  # no more than the padding that ends an archive
        refuse_unfilled(stored, [chunk], is_no_weight_matrix)
    return chunk


def cropped(chunk: Tensor, room: list[int]) -> Tensor:
    """The chunks at an array's far edges are stored at full size."""
    shape = tuple(map(min, chunk.shape, room))
    if shape == chunk.shape:
        return chunk
    return Tensor(
        chunk.name,
        chunk.dtype,
        shape,
        lambda: chunk.items()[tuple(map(slice, shape))],
        verify=chunk.verify,
    )


def read_torch_dist(source: str, members: Mapping[str, Region]) -> dict[str, Tensor]:
    metadata = read_pickle(members[".metadata"], ALLOWED)[0].state
    described: dict[str, Any] = {
        name: entry.state
        for name, entry in metadata["state_dict_metadata"].items()
        if entry.name.endswith(".TensorStorageMetadata") and "_extra_state" not in name
    }
    pieces: dict[str, Pieces] = {name: {} for name in described}
    unread = sum(member.size for member in members.values())
    for chunk, stored in metadata["storage_data"].items():
        name = chunk.state["fqn"]
        place = stored.state
        if name not in described:
            continue
        if place["relative_path"] not in members:
            raise lacking(source, place["relative_path"])
        if place.get("transform_descriptors"):
            raise UnsupportedModelError(
                f"Tensor {name} of {source} is compressed. Save it without."
            )
        offset, length = naturals((place["offset"], place["length"]))
        saved = members[place["relative_path"]].part(offset, length, f"tensor {name[:200]}")
        unread -= length
        if unread < 0:
            raise ValueError("its chunks overlap")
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
