"""Memory-mapped files, and the stretches of them that readers pass around."""

from __future__ import annotations

import contextlib
import json
import os
import re
import struct
import weakref
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from pyengine.checkpoints.dtypes import byte_size
from pyengine.checkpoints.tensor import Bytes, Tensor
from pyengine.errors import ModelFileError
from pyengine.native.mapping import GuardedMap, map_file, renew_guard

# A step to the parent, after which Windows ignores dots and spaces, or to a drive.
LEADS_OUT = re.compile(r"\.\.[. ]*\Z|.:")


class IncompleteFileError(ModelFileError):
    """What is there is sound, as far as it was read, but more should follow."""


class MappedFile:
    """A read-only map. Arrays that view it stay valid after `close`, and keep it mapped."""

    def __init__(self, name: str, stream: IO[bytes]) -> None:
        self.name = name
        self._descriptor = os.dup(stream.fileno())
        self._release = weakref.finalize(self, os.close, self._descriptor)
        self._first_status = self._status()
        self.size, self.modified = self._first_status
        self._bytes = memoryview(map_file(self._descriptor) if self.size else b"")

    @classmethod
    def open(cls, path: Path) -> MappedFile:
        with path.open("rb", buffering=0) as stream:
            return cls(str(path), stream)

    @property
    def whole(self) -> Region:
        return Region(self, self.name, 0, self.size)

    def view(self) -> memoryview:
        renew_guard()
        self.verify()
        return self._bytes

    def verify(self) -> None:
        """Raise if the file has changed, since what was read from it may then be wrong."""
        if not self._release.alive:
            raise ValueError(f"The checkpoint {self.name} is closed.")
        mapping = self._bytes.obj
        faulted = isinstance(mapping, GuardedMap) and mapping.faulted
        if faulted or self._status() != self._first_status:
            raise ModelFileError(
                f"{self.name} was truncated or overwritten while it was open. Load it again."
            )

    def close(self) -> None:
        self._release()
        self._bytes = memoryview(b"")

    def _status(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


class Region(NamedTuple):
    """A whole file, a member of an archive, or one tensor's bytes."""

    file: MappedFile
    name: str
    start: int
    size: int

    def view(self) -> memoryview:
        return self.file.view()[self.start : self.start + self.size]

    def starts_with(self, prefix: bytes) -> bool:
        return bytes(self.view()[: len(prefix)]) == prefix

    def array(self) -> Bytes:
        return np.frombuffer(self.view(), np.uint8)

    def part(self, offset: int, size: int, what: str) -> Region:
        """`size` bytes from `offset`, which must lie inside. `what` names them in errors."""
        if offset < 0 or size < 0:
            raise self.damaged(f"{what} has a negative offset or size")
        if offset + size > self.size:
            raise self.incomplete(what, offset + size)
        return Region(self.file, self.name, self.start + offset, size)

    def tensor(self, name: str, dtype: str, shape: Iterable[int], offset: int) -> Tensor:
        shape = tuple(shape)
        stored = self.part(offset, byte_size(dtype, shape), f"tensor {name}")
        return Tensor(name, dtype, shape, stored.array, mapped=True, verify=self.file.verify)

    def incomplete(self, what: str, needed: int) -> ModelFileError:
        return IncompleteFileError(
            f"{self.name} is incomplete: it has {self.size:,} bytes, and {what} needs "
            f"{needed:,}. Download or copy it again."
        )

    def damaged(self, problem: str) -> ModelFileError:
        return damaged(self.name, problem)


class Cursor:
    """Reads a region's little-endian fields in order. `what` names the current part in errors."""

    def __init__(self, region: Region, position: int = 0) -> None:
        self.region = region
        self.view = region.view()
        self.position = position
        self.what = "the header"

    def expect(self, size: int) -> None:
        if self.position + size > self.region.size:
            raise self.region.incomplete(self.what, self.position + size)

    def take(self, size: int) -> memoryview:
        self.expect(size)
        self.position += size
        return self.view[self.position - size : self.position]

    def fields(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack("<" + codes, self.take(struct.calcsize("<" + codes)))

    def field(self, code: str) -> Any:
        return self.fields(code)[0]

    def align(self, alignment: int) -> None:
        self.position += -self.position % alignment


def damaged(name: str, problem: str) -> ModelFileError:
    return ModelFileError(f"{name} is damaged: {problem}. Download or copy it again.")


@contextlib.contextmanager
def parsing(name: str, *errors: type[Exception]) -> Iterator[None]:
    """Blame the file `name` for whatever goes wrong when its structure is not as expected."""
    usual = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
    errors += (*usual, EOFError, zlib.error)
    try:
        yield
    except errors as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise damaged(name, " ".join(problem.split()).rstrip(".")) from error


def json_object(name: str, text: bytes) -> dict[str, Any]:
    with parsing(name):
        parsed = json.loads(text)
    if not isinstance(parsed, dict):
        raise damaged(name, "it holds no JSON object")
    return parsed


def is_inside(name: str) -> bool:
    """Whether a name that a file states stays within its folder, on every system."""
    steps = re.split(r"[/\\]", name)
    from_root = len(steps) > 1 and not steps[0]
    return not from_root and "\0" not in name and not any(map(LEADS_OUT.match, steps))


def require_inside(source: str, name: str) -> None:
    if not is_inside(name):
        raise ModelFileError(
            f"{source} names the file {name}, which lies outside it. Do not trust it."
        )


def naturals(numbers: Iterable[Any]) -> tuple[int, ...]:
    """Sizes or offsets that a file states, checked before anything computes with them."""
    numbers = tuple(numbers)
    for number in numbers:
        if type(number) is not int or not 0 <= number < 2**63 or len(numbers) > 32:
            raise ValueError("it states an impossible shape or offset")
    return numbers
