"""What the ranks do with a step: all but rank 0 run their layers and pass it on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from pyengine.native import Executor, Plan, Segment, StateKind, StateLayout
from pyengine.native.graph import Floats
from pyengine.runtime.pipeline.ring import Ring
from pyengine.runtime.pipeline.steps import RankMemory, RemoteAllocator, Step
from pyengine.runtime.runner import Outputs, Runner


def serve_stage(ring: Ring, plan: Plan, threads: int, verify: Callable[[], None]) -> None:
    """Returns when rank 0 closes its model."""
    with suppress(EOFError), ring.vital():
        executor = Executor(plan, threads)
        memory = RankMemory(plan.layout)
        while True:
            orders, values = Step.unpacked(ring.receive())
            inputs, given = (values, ()) if plan.inputs else ((), values)
            segments = memory.follow(orders, given)
            # The next stage needs every token's row for its own state.
            segments = [each._replace(wanted=len(each.tokens)) for each in segments]
            outputs = executor.step(segments, inputs)
            verify()
            ring.send(Step(orders, outputs).packed())


def widest_layout(plans: Sequence[Plan]) -> StateLayout:
    """Every kind of state that any stage has, with its largest blocks."""
    largest: dict[StateKind, int] = {}
    for plan in plans:
        for kind, size in plan.layout.block_bytes.items():
            largest[kind] = max(size, largest.get(kind, 0))
    return StateLayout(largest)


class PipelineRunner:
    """Rank 0 sends steps off, and finishes them in the same order when they have come round."""

    def __init__(self, ring: Ring, plans: Sequence[Plan], last_stage: Runner) -> None:
        self.layout = widest_layout(plans)
        self.given_width = max(plan.given_width for plan in plans)
        self.rows = last_stage.rows
        self.stages = ring.size
        self.allocator = RemoteAllocator()
        self.verify = last_stage.verify
        self.prepare = last_stage.prepare
        self.profile = last_stage.profile
        self._ring = ring
        self._last_stage = last_stage
        self._memory = RankMemory(last_stage.layout)

    def launch(self, segments: Sequence[Segment]) -> None:
        with self._ring.vital():
            self._ring.send(self.allocator.step(segments).packed())

    def land(self, outputs: Outputs) -> list[Floats]:
        with self._ring.vital():
            orders, inputs = Step.unpacked(self._ring.receive())
            return self._last_stage.step(self._memory.follow(orders), outputs, inputs)

    def interrupt(self) -> None:
        """The other ranks have done the step, so this one must too."""
