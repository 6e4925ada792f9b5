"""From a graph to phases: runs of operations between which threads must wait for each other."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from pyengine.native.graph import Kernel, Operation, Value


class Kind(IntEnum):
    """How threads share a phase. Phases come round in this order; most rounds skip some."""

    ROWS = 0  # by token, so one operation may feed the next without a wait
    MATMUL = 1  # by rows of the weights
    RECURRENT = 2  # by parts of the state
    ATTENTION = 3  # by heads and spans

    @classmethod
    def of(cls, operation: Operation) -> Kind:
        if operation.state:
            return cls.RECURRENT
        return _KINDS.get(operation.kernel, cls.ROWS)


_KINDS = {Kernel.MATMUL: Kind.MATMUL, Kernel.ATTEND: Kind.ATTENTION}


class Schedule(NamedTuple):
    phases: list[list[Operation]]
    outputs: list[Value]
    every_row: set[Operation]  # what state depends on; the rest runs only for wanted tokens


def schedule(outputs: Sequence[Value], inputs: Sequence[Value]) -> Schedule:
    given = {value.operation for value in inputs}
    operations = operations_behind(outputs, given)

    turn_of = dict.fromkeys(given, -1)
    turns: defaultdict[int, list[Operation]] = defaultdict(list)
    for operation in operations:
        kind = Kind.of(operation)
        latest = max((turn_of[value.operation] for value in operation.values), default=0)
        ready = max(latest + (kind != Kind.ROWS), 0)
        turn_of[operation] = ready + (kind - ready) % len(Kind)
        turns[turn_of[operation]].append(operation)

    phases: list[list[Operation]] = []
    for turn, members in sorted(turns.items()):
        shared = turn % len(Kind) in (Kind.ROWS, Kind.MATMUL)
        phases += [members] if shared else [[member] for member in members]

    every_row = set(given)
    for operation in reversed(operations):
        if operation in every_row or operation.state or operation.kernel is Kernel.WRITE_KV:
            every_row.update([operation], (value.operation for value in operation.values))
    return Schedule(phases, list(outputs), every_row)


def operations_behind(values: Sequence[Value], given: set[Operation]) -> list[Operation]:
    """All that `values` depend on, short of `given`, in the order in which they were written."""
    found = set(given)
    pending = list(values)
    while pending:
        operation = pending.pop().operation
        if operation not in found:
            found.add(operation)
            pending += operation.values
    return sorted(found - given, key=lambda operation: operation.serial)
