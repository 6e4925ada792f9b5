"""A safetensors file: a JSON index, then packed values."""

from dataclasses import replace
from pathlib import Path

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.dtypes import BY_NUMPY_NAME, byte_size
from pyengine.checkpoints.files import Cursor, MappedFile, Region, json_object, naturals, parsing
from pyengine.checkpoints.layout import Entry, place_tensors, refuse_types, stand_ins

MOST_HEADER_BYTES = 100_000_000  # the format's own limit


def read(path: Path, file: MappedFile) -> Checkpoint:
    described, entries = read_index(file.whole)
    tensors = place_tensors(file.whole, entries)
    return replace(described, name=path.stem, tensors=tensors, files=(file,))


def read_header(start: Region) -> Checkpoint:
    described, entries = read_index(start)
    return replace(described, tensors=stand_ins(start.name, entries))


def read_index(region: Region) -> tuple[Checkpoint, list[Entry]]:
    """A checkpoint that has only the metadata, and where its tensors lie."""
    cursor = Cursor(region)
    header_bytes = cursor.field("Q")
    if header_bytes > MOST_HEADER_BYTES:
        raise region.damaged(f"its header claims {header_bytes:,} bytes")
    index = json_object(region.name, bytes(cursor.take(header_bytes)))
    with parsing(region.name):
        metadata = dict(index.pop("__metadata__", None) or {})
        dtypes = {name: entry["dtype"] for name, entry in index.items()}
        known = BY_NUMPY_NAME.values()
        refuse_types(
            region.name, {name: type_ for name, type_ in dtypes.items() if type_ not in known}
        )
        entries = []
        for name, entry in index.items():
            shape = naturals(entry["shape"])
            [start, stop] = naturals(entry["data_offsets"])
            if stop - start != byte_size(dtypes[name], shape):
                raise region.damaged(f"tensor {name} of shape {shape} has {stop - start} bytes")
            entries.append(Entry(cursor.position + start, name, dtypes[name], shape))
    return Checkpoint("", "safetensors", "hub", metadata, {}), entries
