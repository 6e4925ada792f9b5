"""A step as it travels, and how each rank follows the scheduler's handling of state.

The scheduler shares, copies and frees handles just as it would memory. What it did goes round with
the next step, and every rank does the same to the blocks of its own layers.
"""

from __future__ import annotations

import json
from collections import deque
from collections.abc import Sequence
from itertools import count
from mmap import mmap
from typing import Any, NamedTuple, Self, cast

import numpy as np

from pyengine.native import Plan, Segment
from pyengine.native.graph import Floats
from pyengine.runtime.state import map_block

_LENGTH_BYTES = 4


class Step(NamedTuple):
    """On the wire: the length of `orders`, those, and each of the values that cross the cut."""

    orders: bytes
    values: Sequence[Floats] = ()

    def packed(self) -> bytes:
        values = [np.ascontiguousarray(rows).data for rows in self.values]
        return b"".join([len(self.orders).to_bytes(_LENGTH_BYTES), self.orders, *values])

    @classmethod
    def unpacked(cls, message: bytearray, plan: Plan) -> Self:
        start = _LENGTH_BYTES + int.from_bytes(message[:_LENGTH_BYTES])
        floats, values = np.frombuffer(message, np.float32, offset=start), []
        rows = len(floats) // max(1, sum(value.width for value in plan.inputs))
        for value in plan.inputs:
            values.append(floats[: rows * value.width].reshape(rows, value.width))
            floats = floats[rows * value.width :]
        return cls(bytes(message[_LENGTH_BYTES:start]), values)


class Journal:
    """Rank 0's record of what has happened to blocks since the last step was sent."""

    def __init__(self) -> None:
        self._numbers = count(1)
        self._changes: deque[tuple[int, int]] = deque()  # a block, and its source or 0 if freed

    def new_block(self, size: int) -> mmap:
        """State only measures, copies and drops its blocks, and a handle can do all three."""
        return cast(mmap, _Handle(next(self._numbers), size, self._changes))

    def orders(self, segments: Sequence[Segment]) -> bytes:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        return json.dumps([changes, segments], separators=(",", ":"), default=int).encode()


class _Handle:
    def __init__(self, number: int, size: int, changes: deque[tuple[int, int]]) -> None:
        self._number, self._size, self._changes = number, size, changes

    def __int__(self) -> int:
        return self._number

    def __len__(self) -> int:
        return self._size

    def __setitem__(self, everything: slice, source: _Handle) -> None:
        self._changes.append((self._number, source._number))

    def __del__(self) -> None:
        self._changes.append((self._number, 0))


class Blocks:
    """One rank's memory behind the handles. A block is made, as zeros, when a step first has it."""

    def __init__(self, plan: Plan) -> None:
        self._layout = plan.layout
        self._blocks: dict[int, mmap] = {}

    def follow(self, orders: bytes) -> list[Segment]:
        changes, segments = json.loads(orders)
        for number, source in changes:
            if (original := self._blocks.get(source)) is None:
                self._blocks.pop(number, None)
            else:
                self._block(number, len(original))[:] = original
        return [self._with_memory(*segment) for segment in segments]

    def _with_memory(self, tokens: list[int], position: int, wanted: int, *state: Any) -> Segment:
        layout, (pages, window_pages, recurrent) = self._layout, state
        size, window_size = layout.page_bytes, layout.window_page_bytes
        return Segment(
            tokens,
            position,
            wanted,
            [self._block(page, size) for page in pages if size],
            [page and self._block(page, window_size) for page in window_pages if window_size],
            self._block(recurrent, layout.recurrent_bytes) if layout.recurrent_bytes else None,
        )

    def _block(self, number: int, size: int) -> mmap:
        if number not in self._blocks:
            self._blocks[number] = map_block(size)
        return self._blocks[number]
