"""GGUF, versions 1 to 3, whole or split.

The gguf package's reader takes seconds over a vocabulary, so the header is parsed here.
"""

from __future__ import annotations

import re
import struct
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.dtypes import BY_GGML_ID
from pyengine.checkpoints.files import Cursor, MappedFile, Region
from pyengine.checkpoints.layout import (
    Entry,
    by_name,
    place_tensors,
    refuse_types,
    refuse_unfilled,
    stand_ins,
)
from pyengine.checkpoints.strings import decode_strings, end_of_strings
from pyengine.errors import ModelFileError, UnsupportedModelError

NUMBER_CODES = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}
STRING = 8
ARRAY = 9
MOST_ENTRIES = 2**16  # of keys, and of tensors in one file
MOST_ITEMS = 2**22  # in all the arrays of one file
MOST_STRING_BYTES = 2**26
MOST_DIMENSIONS = 4
STRINGS_PER_BOOKMARK = 32
SPLIT_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


class StringArray(Sequence[str]):
    """An array of strings in a header. Iterating decodes them and keeps nothing."""

    def __init__(self, encoded: bytes, count: int, width: int) -> None:
        self._encoded = encoded
        self._count = count
        self._width = width

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        return decode_strings(self._encoded, self._width)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        bookmark, after = divmod(range(self._count)[index], STRINGS_PER_BOOKMARK)
        start = self._skip(self._bookmarks[bookmark], after)
        return self._encoded[start + self._width : self._skip(start, 1)].decode(errors="replace")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | StringArray) and list(self) == list(other)

    def __repr__(self) -> str:
        return f"<{self._count} strings>"

    @cached_property
    def _bookmarks(self) -> Sequence[int]:
        """Where every so many strings start. A decoded list would take megabytes."""
        starts = array("Q", [0])
        for _ in range(self._count // STRINGS_PER_BOOKMARK):
            starts.append(self._skip(starts[-1], STRINGS_PER_BOOKMARK))
        return starts

    def _skip(self, position: int, count: int) -> int:
        return end_of_strings(self._encoded, position, count, self._width)


class Header(Cursor):
    def __init__(self, region: Region) -> None:
        super().__init__(region, position=4)
        self.version = self.field("I")
        if self.version and not self.version & 0xFFFF:
            raise UnsupportedModelError(f"{region.name} is big-endian. Use a little-endian file.")
        if self.version not in (1, 2, 3):
            raise UnsupportedModelError(
                f"{region.name} is GGUF version {self.version}; versions 1 to 3 can be read."
            )
        self.size_code = "I" if self.version == 1 else "Q"
        self.items_left = MOST_ITEMS
        self.tensor_count = self.count(MOST_ENTRIES, "tensors")

    def count(self, most: int, things: str) -> int:
        count: int = self.field(self.size_code)
        if count > most:
            raise self.region.damaged(f"{self.what} claims {count:,} {things}")
        return count

    def string(self) -> str:
        return str(self.take(self.count(MOST_STRING_BYTES, "bytes of text")), "utf-8", "replace")

    def metadata(self) -> dict[str, Any]:
        metadata: dict[str, Any] = {}
        for _ in range(self.count(MOST_ENTRIES, "keys")):
            self.what = "the header"
            key = self.string()
            if key in metadata:
                raise self.region.damaged(f"the key {key[:80]!r} occurs twice")
            self.what = f"the value of {key[:80]!r}"
            metadata[key] = self.value(self.field("I"))
        return metadata

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in NUMBER_CODES:
            return self.field(NUMBER_CODES[kind])
        if kind == STRING:
            return self.string()
        if kind != ARRAY:
            raise self.region.damaged(f"{self.what} has the unknown type {kind}")
        if depth == MOST_DIMENSIONS:
            raise self.region.damaged(f"{self.what} nests arrays too deeply")
        kind = self.field("I")
        count = self.count(self.items_left, "items")
        self.items_left -= count
        if kind in NUMBER_CODES:
            dtype = np.dtype(NUMBER_CODES[kind])
            return np.frombuffer(self.take(count * dtype.itemsize), dtype).tolist()
        if kind == STRING:
            return self.strings(count)
        return [self.value(kind, depth + 1) for _ in range(count)]

    def strings(self, count: int) -> StringArray:
        width = struct.calcsize(self.size_code)
        end = end_of_strings(self.view, self.position, count, width)
        self.expect(end - self.position)
        if end - self.position > MOST_STRING_BYTES:
            raise self.region.damaged(f"{self.what} claims {end - self.position:,} bytes of text")
        return StringArray(bytes(self.take(end - self.position)), count, width)

    def tensor_entry(self) -> tuple[str, tuple[int, ...], int, int]:
        """A tensor's name, shape, type id and offset."""
        self.what = "the list of tensors"
        name = self.string()
        rank = self.field("I")
        if not 1 <= rank <= MOST_DIMENSIONS:
            raise self.region.damaged(f"tensor {name[:80]!r} has {rank} dimensions")
        shape = self.fields(self.size_code * rank)[::-1]
        if 0 in shape:
            raise self.region.damaged(f"tensor {name} has a zero dimension in its shape {shape}")
        return name, shape, self.field("I"), self.field("Q")


def read(path: Path, file: MappedFile) -> Checkpoint:
    """Read the file, and the other parts if it is any one part of a split."""
    opened = read_part(path.stem, file)
    count = opened.metadata.get("split.count", 0)
    if count in (0, 1):
        return opened
    named = SPLIT_NAME.fullmatch(path.name)
    if not named:
        path = path.resolve()
        named = SPLIT_NAME.fullmatch(path.name)
    if not named or int(named[3]) != count:
        raise ModelFileError(
            f"{path} is incomplete: it is one of {count} parts. Give them all their original "
            "names, such as model-00001-of-00002.gguf, in one folder."
        )
    paths = [path.with_name(name) for name in split_names(path.name)]
    if missing := [part.name for part in paths if not part.is_file()]:
        raise ModelFileError(f"{path} is incomplete: its folder lacks {', '.join(missing)}.")
    parts = [opened if part == path else read_part("", MappedFile.open(part)) for part in paths]
    return join_parts(named[1], parts)


def split_names(name: str) -> list[str]:
    """The names of all the parts that belong with the file `name`, which may be itself alone."""
    if not (named := SPLIT_NAME.fullmatch(name)):
        return [name]
    stem, _, count, suffix = named.groups()
    return [f"{stem}-{number + 1:05}-of-{count}{suffix}" for number in range(int(count))] or [name]


def join_parts(name: str, parts: list[Checkpoint]) -> Checkpoint:
    tensors = by_name(name, (tensor for part in parts for tensor in part.tensors.values()))
    for number, part in enumerate(parts):
        stated = [part.metadata.get(f"split.{key}") for key in ("no", "count", "tensors.count")]
        if stated != [number, len(parts), len(tensors)]:
            raise ModelFileError(
                f"{part.files[0].name} is not part {number + 1} of this set of {len(parts)} files "
                f"and {len(tensors)} tensors. Download all the parts again."
            )
    metadata = without_split_keys(parts[0].metadata)
    files = tuple(file for part in parts for file in part.files)
    return replace(parts[0], name=name, metadata=metadata, tensors=tensors, files=files)


def without_split_keys(metadata: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in metadata.items() if not key.startswith("split.")}


def read_part(name: str, file: MappedFile) -> Checkpoint:
    described, entries = read_index(file.whole)
    tensors = place_tensors(file.whole, entries)
    refuse_unfilled(file.whole, tensors.values(), lambda last: not last.name.endswith(".weight"))
    return replace(described, name=name, tensors=tensors, files=(file,))


def read_header(start: Region) -> Checkpoint:
    described, entries = read_index(start)
    return replace(described, tensors=stand_ins(start.name, entries))


def read_index(region: Region) -> tuple[Checkpoint, list[Entry]]:
    """A checkpoint that has only the metadata, and where its tensors lie."""
    header = Header(region)
    metadata = header.metadata()
    entries = [header.tensor_entry() for _ in range(header.tensor_count)]
    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment <= 0 or alignment.bit_count() != 1:
        raise region.damaged(f"its alignment, {alignment}, is not a power of two")
    header.align(alignment)
    refuse_types(
        region.name, {name: f"type {id_}" for name, _, id_, _ in entries if id_ not in BY_GGML_ID}
    )
    return Checkpoint("", f"GGUF v{header.version}", "gguf", metadata, {}), [
        Entry(header.position + offset, name, BY_GGML_ID[id_], shape)
        for name, shape, id_, offset in entries
    ]
