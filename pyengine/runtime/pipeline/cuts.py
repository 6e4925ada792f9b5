"""Where to cut a forward pass into stages, and which values cross each cut."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from pyengine.architectures import Forward
from pyengine.native import Value
from pyengine.native.graph import Kernel, Operation
from pyengine.native.schedule import operations_behind
from pyengine.native.weights import stored_bytes


class Span(NamedTuple):
    """A stage's part of the forward pass. The first has the embedding, and the last the head."""

    layers: range
    inputs: list[Value]
    outputs: list[Value]


def cut(forward: Forward, shares: Sequence[float]) -> list[Span]:
    """One span for each share, with bytes of weights as nearly in proportion as layers allow."""
    layers = len(forward.residuals)
    sizes, crossing = _survey(forward)
    places = [
        place
        for place in range(1, layers)
        if not any(operation.kernel is Kernel.WRITE_KV for operation in crossing[place])
    ]
    if len(shares) > len(places) + 1:
        sharing = ", some of which share their state" if len(places) + 1 < layers else ""
        raise ValueError(
            f"There are {len(shares)} ranks, but the model has {layers} layers{sharing}. "
            f"Use at most {len(places) + 1} ranks."
        )
    values = [[operation.result for operation in each] for each in crossing] + [[forward.output]]
    edges = _balanced(sizes, places, shares)
    return [Span(range(start, end), values[start], values[end]) for start, end in pairwise(edges)]


def _survey(forward: Forward) -> tuple[list[int], list[list[Operation]]]:
    """For each layer: the bytes of its weights, and the earlier results still needed at it."""
    ends = [value.operation.serial for value in forward.residuals[:-1]]
    operations = operations_behind([forward.output], set())
    layer_of = {operation: bisect_left(ends, operation.serial) for operation in operations}
    last_reader = {value.operation: layer_of[each] for each in operations for value in each.values}
    sizes = [0] * len(forward.residuals)
    crossing: list[list[Operation]] = [[] for _ in sizes]
    for operation, layer in layer_of.items():
        sizes[layer] += sum(map(stored_bytes, operation.weights))
        if operation.values or operation.weights:  # the rest follow from the position alone
            for later in range(layer, last_reader.get(operation, layer)):
                crossing[later + 1].append(operation)
    return sizes, crossing


def _balanced(sizes: list[int], places: list[int], shares: Sequence[float]) -> list[int]:
    """The edges that minimize the sum of bytes² / share, as bytes in proportion would."""
    before = list(accumulate(sizes, initial=0))
    best = {0: (0.0, [0])}  # by the layer at which the stages so far end
    for share in shares:
        best = {
            end: min(
                (cost + (before[end] - before[start]) ** 2 / share, [*edges, end])
                for start, (cost, edges) in best.items()
                if start < end
            )
            for end in [*places, len(sizes)]
            if end > min(best)
        }
    return best[len(sizes)][1]
