"""The scheduler's one way to the native executor."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from mmap import mmap

from pyengine.checkpoints import Tensor, side_by_side
from pyengine.native import Executor, Plan, Segment
from pyengine.native.graph import Floats
from pyengine.runtime.info import PhaseProfile
from pyengine.runtime.request import Output
from pyengine.runtime.state import map_block

MOST_LOGIT_ROWS = 32  # of one step; each is as wide as the vocabulary


class Runner:
    """Runs the steps of one network. Only `interrupt` is for other threads than the engine's."""

    def __init__(
        self, plan: Plan, hidden_plan: Callable[[], Plan], threads: int, verify: Callable[[], None]
    ) -> None:
        """`verify` raises if the mapped files have changed, which a step would not survive."""
        self.layout = plan.layout
        self.rows = plan.rows
        self.verify = verify
        self.new_block: Callable[[int], mmap] = map_block
        self._phases = plan.phases
        self._hidden_plan = hidden_plan
        self._threads = threads
        transposes = [w for w in plan.weights if isinstance(w, Tensor) and w.is_transpose]
        copies = side_by_side(lambda tensor: tensor.data, transposes, threads)
        self._latest = Executor(plan, threads)
        del copies  # a tensor's data lasts while anyone holds it, as the executor now does
        self._executors: dict[Output, Executor] = {"logits": self._latest}

    def step(
        self, segments: Sequence[Segment], output: Output = "logits", inputs: Sequence[Floats] = ()
    ) -> Floats:
        """One row for each wanted token, valid until the next step."""
        if output not in self._executors:
            self._executors[output] = Executor(self._hidden_plan(), self._threads)
        self._latest = self._executors[output]
        return self._latest.step(segments, inputs)[0]

    def interrupt(self) -> None:
        self._latest.interrupt()

    def profile(self) -> list[PhaseProfile]:
        times = zip(self._phases, self._executors["logits"].profile(), strict=True)
        return [
            PhaseProfile(
                phase.name,
                seconds,
                phase.weight_bytes,
                phase.multiplies(wanted=True),
                phase.multiplies(wanted=False),
            )
            for phase, seconds in times
        ]
