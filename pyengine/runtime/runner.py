"""The scheduler's one way to the native executor."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias

from pyengine.checkpoints import Tensor
from pyengine.native import Executor, Plan, Segment, StateLayout, Value
from pyengine.native.graph import Floats
from pyengine.native.mapping import renew_guard
from pyengine.runtime.info import PhaseProfile
from pyengine.runtime.request import Output
from pyengine.runtime.state import Allocator, LocalAllocator

MOST_LOGIT_ROWS = 32  # of one step; each is as wide as the vocabulary

Outputs: TypeAlias = tuple[Output, ...]


class StepRunner(Protocol):
    """Takes steps, and finishes them in the same order.

    Only `interrupt` and `verify` are for other threads than the engine's.
    """

    layout: StateLayout
    rows: int  # the most tokens in one step
    given_width: int  # of the rows that it takes in place of tokens; 0 if it takes none
    stages: int  # how many steps it can work on at once

    @property
    def allocator(self) -> Allocator: ...

    def verify(self) -> None:
        """Raise if the model's files have changed, since steps may then have read wrong weights."""

    def prepare(self, outputs: Outputs) -> object:
        """Get ready for steps that give these outputs, or raise ValueError."""

    def launch(self, segments: Sequence[Segment]) -> None:
        """Queue a step. In one process, it runs only in `land`."""

    def land(self, outputs: Outputs) -> list[Floats]:
        """Finish the oldest step. Each output has a row for each wanted token, until the next."""

    def interrupt(self) -> None:
        """Make `land` raise InterruptedError, if the step can be given up."""

    def profile(self) -> list[PhaseProfile]: ...


class Runner:
    """Runs a plan in this process, one step at a time."""

    stages = 1

    def __init__(
        self, plan: Plan, values: Mapping[Output, Value], threads: int, verify: Callable[[], None]
    ) -> None:
        """`values` are those of the plan's graph that a step may be asked for, by name."""
        self.plan = plan
        self.layout = plan.layout
        self.rows = plan.rows
        self.given_width = plan.given_width
        self.verify = verify
        self.allocator = LocalAllocator()
        self._values = values
        self._threads = threads
        self._launched: list[Sequence[Segment]] = []
        copies = _transposed_on_threads(plan, threads)
        self._main = self._latest = Executor(plan, threads)
        del copies  # a tensor's data lasts while anyone holds it, as the executor now does
        self._executors: dict[Outputs, Executor] = {}

    def prepare(self, outputs: Outputs) -> Executor:
        if outputs not in self._executors:
            self._executors[outputs] = self._executor_for(outputs)
        return self._executors[outputs]

    def step(
        self,
        segments: Sequence[Segment],
        outputs: Outputs = ("logits",),
        inputs: Sequence[Floats] = (),
    ) -> list[Floats]:
        renew_guard()
        self._latest = self.prepare(outputs)
        return self._latest.step(segments, inputs)

    def launch(self, segments: Sequence[Segment]) -> None:
        self._launched.append(segments)

    def land(self, outputs: Outputs) -> list[Floats]:
        return self.step(self._launched.pop(0), outputs)

    def interrupt(self) -> None:
        self._latest.interrupt()

    def profile(self) -> list[PhaseProfile]:
        return [
            PhaseProfile(
                phase.name,
                seconds,
                phase.weight_bytes,
                phase.multiplies(wanted=True),
                phase.multiplies(wanted=False),
            )
            for phase, seconds in zip(self.plan.phases, self._main.profile(), strict=True)
        ]

    def _executor_for(self, outputs: Outputs) -> Executor:
        if unknown := [name for name in outputs if name not in self._values]:
            raise ValueError(f"The model has no output {unknown[0]!r}")
        values = [self._values[name] for name in outputs]
        if values == self.plan.outputs:
            return self._main
        plan = self.plan.with_outputs(values)
        if plan.state_places != self.plan.state_places:
            raise ValueError(f"The outputs {outputs} do not come from the layers that run here")
        return Executor(plan, self._threads)


def _transposed_on_threads(plan: Plan, threads: int) -> list[object]:
    """The data of the matrices that the file holds the other way round, as GPT-2's does."""
    transposes = [each for each in plan.weights if isinstance(each, Tensor) and each.is_transpose]
    if not transposes:
        return []
    # Only here, since the import fails in a thread that has outlived the main one.
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda tensor: tensor.data, transposes))
