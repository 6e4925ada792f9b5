"""What the ranks do with a step: all but rank 0 run their layers and pass it on."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress

from pyengine.native import Executor, Plan, Segment, StateLayout
from pyengine.native.graph import Floats
from pyengine.runtime.pipeline.ring import Ring
from pyengine.runtime.pipeline.steps import Blocks, Journal, Step
from pyengine.runtime.request import Output
from pyengine.runtime.runner import Runner


def serve_stage(ring: Ring, plan: Plan, threads: int, verify: Callable[[], None]) -> None:
    """Returns when rank 0 closes its model."""
    with suppress(EOFError), ring.vital():
        executor, blocks = Executor(plan, threads), Blocks(plan)
        while True:
            orders, inputs = Step.unpacked(ring.receive(), plan)
            verify()
            # The next stage needs every token's row for its own state.
            segments = [each._replace(wanted=len(each.tokens)) for each in blocks.follow(orders)]
            ring.send(Step(orders, executor.step(segments, inputs)).packed())


class LastStage(Runner):
    """Rank 0 sends steps off, and finishes them in the same order when they have come round."""

    def __init__(
        self,
        ring: Ring,
        layout: StateLayout,
        plan: Plan,
        hidden_plan: Callable[[], Plan],
        threads: int,
        verify: Callable[[], None],
    ) -> None:
        """`layout` has every kind of state that any rank holds."""
        super().__init__(plan, hidden_plan, threads, verify)
        self.ring = ring
        self.layout = layout
        self._plan = plan
        self._journal, self._blocks = Journal(), Blocks(plan)
        self.new_block = self._journal.new_block

    def launch(self, segments: Sequence[Segment]) -> None:
        with self.ring.vital():
            self.ring.send(Step(self._journal.orders(segments)).packed())

    def land(self, output: Output) -> Floats:
        with self.ring.vital():
            orders, inputs = Step.unpacked(self.ring.receive(), self._plan)
            return self.step(self._blocks.follow(orders), output, inputs)

    def interrupt(self) -> None:
        """The other ranks have done the step, so this one must too."""
