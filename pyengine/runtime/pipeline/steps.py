"""A step as it travels, and how each rank follows the scheduler's handling of state.

The scheduler's blocks are only numbers. What it copied and freed goes round with the next step,
and every rank does the same to the memory of its own layers.
"""

from __future__ import annotations

import json
import weakref
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import count
from mmap import mmap
from typing import Any, NamedTuple, Self

import numpy as np

from pyengine.native import Segment, StateKind, StateLayout
from pyengine.native.graph import Floats
from pyengine.native.state import Block
from pyengine.runtime.state import map_block


class Step(NamedTuple):
    """On the wire: `orders`, which is a line of JSON, then each of `values` in NumPy's format.

    From rank 0 the values are the segments' given rows, and later those that cross the cut.
    """

    orders: bytes
    values: Sequence[Floats] = ()

    def packed(self) -> bytes:
        stream = BytesIO()
        stream.write(self.orders)
        for rows in self.values:
            np.save(stream, np.ascontiguousarray(rows, np.float32))
        return stream.getvalue()

    @classmethod
    def unpacked(cls, message: bytearray) -> Self:
        stream = BytesIO(message)
        orders = stream.readline()
        values = []
        while stream.tell() < len(message):
            values.append(np.load(stream, allow_pickle=False))
        return cls(orders, values)


@dataclass(eq=False)
class RemoteBlock:
    """Stands for one block on every rank."""

    number: int
    size: int

    def __len__(self) -> int:
        return self.size


class RemoteAllocator:
    """Rank 0's record of what has happened to blocks since the last step was sent."""

    def __init__(self) -> None:
        self._numbers = count(1)
        # A block's number, with that of the block to copy into it, or None if it is freed.
        self._changes: deque[tuple[int, int | None]] = deque()

    def allocate(self, size: int) -> Block:
        block = RemoteBlock(next(self._numbers), size)
        weakref.finalize(block, self._changes.append, (block.number, None))
        return block

    def copy(self, source: Block, target: Block) -> None:
        self._changes.append((_number(target), _number(source)))

    def step(self, segments: Sequence[Segment]) -> Step:
        changes = [self._changes.popleft() for _ in range(len(self._changes))]
        orders = {"changes": changes, "segments": list(map(_described, segments))}
        text = json.dumps(orders, separators=(",", ":"), default=lambda array: array.tolist())
        given_rows = [rows for each in segments for _, rows in each.given_rows]
        return Step(text.encode() + b"\n", given_rows)


def _number(block: Block) -> int:
    assert isinstance(block, RemoteBlock)
    return block.number


def _described(segment: Segment) -> dict[str, Any]:
    blocks = [
        (kind, [block and _number(block) for block in blocks])
        for kind, blocks in segment.blocks.items()
    ]
    fields = {name: value for name, value in segment._asdict().items() if value is not None}
    return fields | {"blocks": blocks, "given_rows": [first for first, _ in segment.given_rows]}


class RankMemory:
    """One rank's share of each remote block. It is made, as zeros, when a step first has it."""

    def __init__(self, layout: StateLayout) -> None:
        self._block_bytes = layout.block_bytes
        self._blocks: dict[int, mmap] = {}

    def follow(self, orders: bytes, given: Sequence[Floats] = ()) -> list[Segment]:
        """The step's segments. Only the rank that has the embedding passes the `given` rows."""
        decoded = json.loads(orders)
        for number, source in decoded["changes"]:
            if source in self._blocks:
                original = self._blocks[source]
                self._block(number, len(original))[:] = original
            else:  # freed, or a copy of zeros
                self._blocks.pop(number, None)
        rows = iter(given)
        for fields in decoded["segments"]:
            fields["blocks"] = self._own_blocks(fields["blocks"])
            fields["given_rows"] = list(zip(fields["given_rows"], rows, strict=False))
        return [Segment(**fields) for fields in decoded["segments"]]

    def _own_blocks(self, described: list[Any]) -> dict[StateKind, list[mmap | None]]:
        numbers = {StateKind(*kind): each for kind, each in described}
        return {
            kind: [number and self._block(number, size) for number in numbers[kind]]
            for kind, size in self._block_bytes.items()
        }

    def _block(self, number: int, size: int) -> mmap:
        if number not in self._blocks:
            self._blocks[number] = map_block(size)
        return self._blocks[number]
