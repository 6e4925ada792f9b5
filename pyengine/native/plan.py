"""A plan: operations in order, with a place for every value and for every layer's state."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pyengine.native import kernels
from pyengine.native.graph import Kernel, Operation, Value, Weights, require
from pyengine.native.schedule import Kind, Schedule, schedule
from pyengine.native.state import StateKind, StateLayout
from pyengine.native.weights import stored_bytes

FLOAT_BYTES = 4
CACHE_LINE = 64
# An encoder's step takes short texts up to so many tokens, whose values then stay in the cache.
PACKED_ROWS = 256
MOST_PACKED = 32  # texts


class Place(NamedTuple):
    """Where a value's rows lie, in bytes. A stride of 0 means one row in each thread's memory."""

    offset: int
    stride: int


class Phase(NamedTuple):
    kind: Kind
    operations: list[Operation]
    every_row: set[Operation]

    @property
    def name(self) -> str:
        """The same for the same work in each layer."""
        if self.kind != Kind.MATMUL:
            return " ".join(dict.fromkeys(operation.kernel for operation in self.operations))
        firsts = [operation.weights[0] for operation in self.operations]
        roles = dict.fromkeys(_role(weights.name) for weights in firsts)
        return " ".join([*roles, *dict.fromkeys(weights.dtype for weights in firsts)])

    @property
    def weight_bytes(self) -> int:
        """What one token reads."""
        return sum(_matrices_read(each) * stored_bytes(each.weights[0]) for each in self._matmuls)

    def multiplies(self, *, wanted: bool) -> int:
        """Multiply-adds with weights, for one token whose output is or is not wanted."""
        matmuls = [matmul for matmul in self._matmuls if wanted or matmul in self.every_row]
        return sum(_matrices_read(each) * math.prod(each.weights[0].shape) for each in matmuls)

    @property
    def _matmuls(self) -> list[Operation]:
        return self.operations if self.kind == Kind.MATMUL else []


class Plan:
    """The work behind `outputs`, for up to `rows` tokens a step. No weight is read to make it."""

    def __init__(
        self,
        outputs: Sequence[Value],
        *,
        inputs: Sequence[Value] = (),
        kv_type: str = "F16",
        rows: int = 128,
    ) -> None:
        if kv_type not in kernels.CACHE_TYPES:
            raise ValueError(f"kv_type must be one of {kernels.CACHE_TYPES}, not {kv_type!r}")
        order = schedule(outputs, inputs)
        self.rows = rows
        self.kv_type = kv_type
        self.inputs = list(inputs)
        self.outputs = order.outputs
        self.every_row = order.every_row
        self.phases = [Phase(Kind.of(each[0]), each, self.every_row) for each in order.phases]
        operations = [operation for members in order.phases for operation in members]
        self.weights: list[Weights] = list(
            {id(matrix): matrix for each in operations for matrix in each.weights}.values()
        )
        self.layout, self.state_places = _lay_out_state(operations, kv_type)
        self.scratch_page_bytes = _scratch_page_bytes(operations, kv_type)
        self.bidirectional = self.scratch_page_bytes > 0
        require(not (self.bidirectional and self.layout.block_bytes), "an encoder keeps state")
        self.buffers = _Buffers(order, inputs, rows)

    @property
    def given_width(self) -> int:
        """Of the rows that a segment may give in place of tokens; 0 if it takes none."""
        operations = (operation for phase in self.phases for operation in phase.operations)
        return max(
            (each.width for each in operations if each.kernel is Kernel.SUBSTITUTE), default=0
        )

    def with_outputs(self, outputs: Sequence[Value]) -> Plan:
        return Plan(outputs, inputs=self.inputs, kv_type=self.kv_type, rows=self.rows)

    def place(self, value: Value) -> Place:
        offset, stride = self.buffers.places[value.operation]
        return Place(offset + value.offset * FLOAT_BYTES, stride)

    def scratch_bytes(self, rows: int, wanted: int) -> int:
        """The memory that values take in a step of `rows` tokens, of which `wanted` give output."""
        places = self.buffers.places
        wanted = rows if self.bidirectional else wanted  # to be pooled
        pages = rows // kernels.PAGE_TOKENS + MOST_PACKED
        tall = {places[operation] for operation in self.every_row if operation in places}
        shared = sum(p.stride * (rows if p in tall else wanted) for p in set(places.values()))
        return shared + self.buffers.private_bytes + pages * self.scratch_page_bytes


class _Buffers:
    """Gives each value a place, and hands the place on once its last reader is done."""

    def __init__(self, order: Schedule, inputs: Sequence[Value], rows: int) -> None:
        self.places: dict[Operation, Place] = {}
        self.shared_bytes = self.private_bytes = 0
        self._rows = rows
        self._free: defaultdict[tuple[int, bool], list[Place]] = defaultdict(list)

        last_phase = {
            value.operation: index
            for index, members in enumerate(order.phases)
            for reader in members
            for value in reader.values
        } | {value.operation: len(order.phases) for value in order.outputs}
        ending: defaultdict[int, list[tuple[tuple[int, bool], Place]]] = defaultdict(list)
        for value in inputs:
            self.places[value.operation] = self._take(_stride(value.operation.width), False)
        for index, members in enumerate(order.phases):
            for operation in members:
                shape = (_stride(operation.width), last_phase[operation] == index)
                self.places[operation] = self._take(*shape)
                ending[last_phase[operation]].append((shape, self.places[operation]))
            for shape, place in ending.pop(index, ()):
                self._free[shape].append(place)

    def _take(self, stride: int, private: bool) -> Place:
        if free := self._free[stride, private]:
            return free.pop()
        if private:
            self.private_bytes += stride
            return Place(self.private_bytes - stride, 0)
        self.shared_bytes += stride * self._rows
        return Place(self.shared_bytes - stride * self._rows, stride)


def _matrices_read(matmul: Operation) -> int:
    """By one token: its chosen experts, or the one matrix, however many terms its input has."""
    return min(len(matmul.weights), matmul.sizes[0])


def _stride(width: int) -> int:
    """An odd number of cache lines, so that rows do not compete for the same cache sets."""
    return (-(-width * FLOAT_BYTES // CACHE_LINE) | 1) * CACHE_LINE


def _lay_out_state(
    operations: list[Operation], kv_type: str
) -> tuple[StateLayout, dict[Operation, tuple[int, int]]]:
    """The layout, and for each operation with state, the index of its kind and its offset."""
    sizes: dict[StateKind, int] = {}
    places = {}
    for operation in operations:
        if operation.state:
            kind = StateKind(paged=False)
            size = operation.state * FLOAT_BYTES
        elif operation.kernel is Kernel.WRITE_KV:
            heads, head_size, window, bidirectional = operation.sizes
            if bidirectional:
                places[operation] = (0, 0)
                continue
            kind = StateKind(paged=True, window=window)
            size = heads * kernels.cache_head_bytes(kv_type, head_size)
        else:
            continue
        offset = sizes.setdefault(kind, 0)
        places[operation] = (list(sizes).index(kind), offset)
        sizes[kind] += size
    return StateLayout(sizes), places


def _scratch_page_bytes(operations: list[Operation], kv_type: str) -> int:
    """Of the pages that all bidirectional caches use, one layer after another."""
    size = 0
    latest = None
    for operation in operations:
        if operation.kernel not in (Kernel.WRITE_KV, Kernel.ATTEND):
            continue
        heads, head_size, _, bidirectional = operation.sizes
        if bidirectional and operation.kernel is Kernel.WRITE_KV:
            size = max(size, heads * kernels.cache_head_bytes(kv_type, head_size))
            latest = operation.result
        elif bidirectional:
            require(operation.values[1] == latest, "a layer attends to overwritten keys")
    return size


def _role(tensor_name: str) -> str:
    """'attn_q' for 'blk.7.attn_q.weight'."""
    return tensor_name.removesuffix(".weight").rpartition(".")[2]
