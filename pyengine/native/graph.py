"""Values and the operations that make them: what an architecture builds and a plan orders."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyengine.errors import ModelFileError

Floats: TypeAlias = NDArray[np.float32]


class Weights(Protocol):
    """A matrix of [rows, columns], as a file stores it. Only an executor asks for `data`."""

    @property
    def name(self) -> str: ...
    @property
    def dtype(self) -> str: ...
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def data(self) -> NDArray[np.uint8]: ...


class Kernel(StrEnum):
    """What an operation computes."""

    INPUT = auto()  # nothing: the caller of the step supplies the value
    EMBED = auto()
    MATMUL = auto()
    WRITE_KV = auto()
    ATTEND = auto()
    # The rest are the entries of csrc/kernels/row_table.h.
    ADD = auto()
    ADD_TERMS = auto()
    MULTIPLY = auto()
    SCALE = auto()
    SCALE_BY = auto()
    SUBSTITUTE = auto()
    TAKE = auto()
    PAD = auto()
    EXP = auto()
    GELU = auto()
    GELU_TANH = auto()
    RELU_SQUARED = auto()
    SIGMOID = auto()
    SILU = auto()
    SOFTPLUS = auto()
    TANH = auto()
    CENTER = auto()
    RMS_NORM = auto()
    ROTATION = auto()
    ROPE_ADJACENT = auto()
    ROPE_HALVES = auto()
    QUANTIZE = auto()
    QUANTIZE_TWICE = auto()
    QUANTIZE_INT16 = auto()
    ROUTE = auto()
    MIX = auto()
    CONVOLVE = auto()
    DELTA_RULE = auto()


class Operation:
    """One run of a kernel. csrc/kernels says what `sizes` and `factors` mean to each."""

    _serials = itertools.count()

    def __init__(
        self,
        kernel: Kernel,
        inputs: tuple[Value | Floats, ...],
        width: int,
        sizes: tuple[int, ...] = (),
        factors: tuple[float, ...] = (),
        weights: tuple[Weights, ...] = (),
        state: int = 0,  # floats that each sequence carries from token to token
        parts: int = 1,  # shares of that state which threads may advance independently
    ) -> None:
        self.kernel = kernel
        self.inputs = inputs
        self.width = width
        self.sizes = sizes
        self.factors = factors
        self.weights = weights
        self.state = state
        self.parts = parts
        self.values = [each for each in inputs if isinstance(each, Value)]  # made by others
        self.serial = next(self._serials)

    @property
    def result(self) -> Value:
        return Value(self, 0, self.width)


@dataclass(frozen=True)
class Value:
    """`width` floats for each token: some columns of an operation's result.

    `+` and `*` work element by element, with another value or a constant vector; `*` also takes
    a number, or a value of width 1. Slicing is free.
    """

    operation: Operation
    offset: int
    width: int

    def __add__(self, other: Value | Floats) -> Value:
        return Operation(Kernel.ADD, (self, operand(other, self.width)), self.width).result

    def __mul__(self, other: Value | Floats | float) -> Value:
        if not isinstance(other, Value | np.ndarray):
            return Operation(Kernel.SCALE, (self,), self.width, factors=(other,)).result
        if isinstance(other, Value) and other.width == 1:
            return Operation(Kernel.SCALE_BY, (self, other), self.width).result
        return Operation(Kernel.MULTIPLY, (self, operand(other, self.width)), self.width).result

    def __getitem__(self, columns: slice) -> Value:
        start = columns.start or 0
        stop = self.width if columns.stop is None else columns.stop
        require(0 <= start < stop <= self.width, f"no columns {start}:{stop} in {self.width}")
        return Value(self.operation, self.offset + start, stop - start)

    def split(self, *widths: int) -> list[Value]:
        """Cut into neighbours of these widths, which must cover the whole."""
        require(sum(widths) == self.width, f"widths {widths} do not add up to {self.width}")
        edges = itertools.accumulate(widths, initial=0)
        return [self[start:stop] for start, stop in itertools.pairwise(edges)]


def require(condition: bool, problem: str) -> None:
    """Kernels check nothing, so every shape that a file dictates passes through here."""
    if not condition:
        raise ModelFileError(f"The model's shapes do not fit together: {problem}.")


def operand(source: Value | Floats, width: int) -> Value | Floats:
    """Check the width of a value or a constant, and give a constant the layout of a row."""
    found = source.width if isinstance(source, Value) else source.size
    require(found == width, f"{found} values where {width} are needed")
    return source if isinstance(source, Value) else np.array(source, np.float32).ravel()
