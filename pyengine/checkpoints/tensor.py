"""A named array whose bytes are not touched until they are asked for."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pyengine.checkpoints.dtypes import BY_NUMPY_NAME, DTYPES, byte_size
from pyengine.errors import ModelFileError, UnsupportedModelError

Bytes: TypeAlias = NDArray[np.uint8]
# NumPy refuses a larger shape even if one axis is 0, so empty axes are left out of the count.
MOST_VALUES = 2**59


def quietly() -> np.errstate:
    """Damaged weights become NaN or infinity, without NumPy's printed warning."""
    return np.errstate(all="ignore")


class Tensor:
    """`shape` values of type `dtype`, in NumPy's order of dimensions.

    `load` returns an array of any shape and type that holds the stored bytes: a view of a mapped
    file, or something that it computes. Its result is shared for as long as anyone holds it, and
    no longer, so going through a model a tensor at a time takes the memory of one tensor.
    `mapped` says that `load` copies nothing, and returns the bytes as `data` describes them.
    `verify` raises if the file behind it has changed. It is called after each copy is made.
    """

    def __init__(
        self,
        name: str,
        dtype: str,
        shape: Iterable[int],
        load: Callable[[], NDArray[Any]],
        *,
        mapped: bool = False,
        verify: Callable[[], None] = lambda: None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = tuple(shape)
        self.mapped = mapped
        self.verify = verify
        self._load = load
        self._loaded: Callable[[], Bytes | None] = lambda: None
        self._transpose: Tensor | None = None
        block = DTYPES[dtype].block_values
        natural = all(type(size) is int and size >= 0 for size in self.shape)
        if not natural or math.prod(filter(None, self.shape)) > MOST_VALUES:
            raise ModelFileError(f"Tensor {name} has the impossible shape {self.shape}.")
        if (self.shape[-1] if self.shape else 1) % block:
            raise ModelFileError(
                f"Tensor {name} of shape {self.shape} does not fill {dtype}'s blocks of {block}."
            )

    @classmethod
    def from_array(cls, name: str, array: ArrayLike) -> Tensor:
        """Wrap an array, without copying it if it is contiguous."""
        values = np.asarray(array)
        if values.dtype.name not in BY_NUMPY_NAME or not values.dtype.isnative:
            raise TypeError(
                f"Tensor {name} has the unsupported dtype {values.dtype}; "
                f"use one of {', '.join(BY_NUMPY_NAME)}."
            )
        return cls(name, BY_NUMPY_NAME[values.dtype.name], values.shape, lambda: values)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}, {self.shape})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return byte_size(self.dtype, self.shape)

    @property
    def quantized(self) -> bool:
        return DTYPES[self.dtype].block_values > 1

    @property
    def is_transpose(self) -> bool:
        return self._transpose is not None

    @property
    def data(self) -> Bytes:
        """The stored bytes: flat, contiguous, read-only and of no particular alignment."""
        if self.mapped:
            return self._load()
        data = self._loaded()
        if data is None:
            with quietly():
                flat = np.ascontiguousarray(self._load()).reshape(-1).view(np.uint8)
            self.verify()
            if flat.size != self.nbytes:
                raise ModelFileError(f"{self} needs {self.nbytes} bytes but has {flat.size}.")
            # Going through a memoryview makes `data` the base of every view taken from it.
            # Those views then keep it alive, and the weak reference with it.
            data = np.frombuffer(flat.data.toreadonly(), np.uint8)
            self._loaded = weakref.ref(data)
        return data

    def items(self) -> NDArray[np.unsignedinteger[Any]]:
        """The bits of each value as an integer: a way to rearrange any unquantized type."""
        if self.quantized:
            raise UnsupportedModelError(f"{self} is quantized, so only its rows can be rearranged.")
        return self.data.view(f"u{DTYPES[self.dtype].block_bytes}").reshape(self.shape)

    def numpy(self) -> NDArray[Any]:
        """A read-only view of the values, or a float32 copy if NumPy has no such type."""
        dtype = DTYPES[self.dtype].numpy
        return self.data.view(dtype).reshape(self.shape) if dtype else self.floats()

    def floats(self) -> NDArray[np.float32]:
        """The values as float32, dequantized if need be."""
        values = self._decoded()
        self.verify()
        return values

    def _decoded(self) -> NDArray[np.float32]:
        if self.dtype == "BF16":
            return np.asarray(np.left_shift(self.items(), 16, dtype=np.uint32)).view(np.float32)
        if not self.quantized:
            with quietly():
                return self.numpy().astype(np.float32, copy=False)
        from pyengine.native import WEIGHT_TYPES
        from pyengine.native.weights import decoded

        if self.dtype not in WEIGHT_TYPES:
            raise UnsupportedModelError(f"{self} is of a type that cannot be decoded.")
        return decoded(self).reshape(self.shape)

    def __getitem__(self, rows: int | slice) -> Tensor:
        """One row or a run of rows along the first axis, without copying."""
        chosen = range(self.shape[0])[rows]
        if isinstance(chosen, int):
            first = chosen
            shape = self.shape[1:]
        elif chosen.step == 1:
            first = chosen.start
            shape = (len(chosen), *self.shape[1:])
        else:
            raise ValueError("A tensor can only be sliced with a step of 1.")
        skipped = (first, *self.shape[1:])
        if math.prod(skipped) % DTYPES[self.dtype].block_values:
            raise ValueError(f"{self} can only be sliced between its blocks.")
        start = byte_size(self.dtype, skipped)
        stop = start + byte_size(self.dtype, shape)
        return self._view(self.name, shape, lambda: self.data[start:stop])

    def reshaped(self, *shape: int) -> Tensor:
        if math.prod(shape) != self.size:
            raise ModelFileError(f"{self} should have the shape {shape}.")
        return self._view(self.name, shape, lambda: self.data)

    def renamed(self, name: str) -> Tensor:
        renamed = self._view(name, self.shape, lambda: self.data)
        renamed._transpose = self._transpose
        return renamed

    def transposed(self) -> Tensor:
        """The axes in reverse order. This copies when loaded, unless it undoes a transposition."""
        if self._transpose is not None:
            return self._transpose.renamed(self.name)
        if self.quantized:  # blocks run along rows, so they must be decoded
            return Tensor(self.name, "F32", self.shape[::-1], lambda: self.floats().T)
        transposed = Tensor(
            self.name, self.dtype, self.shape[::-1], lambda: self.items().T, verify=self.verify
        )
        transposed._transpose = self
        return transposed

    def _view(self, name: str, shape: tuple[int, ...], load: Callable[[], Bytes]) -> Tensor:
        return Tensor(name, self.dtype, shape, load, mapped=self.mapped, verify=self.verify)
