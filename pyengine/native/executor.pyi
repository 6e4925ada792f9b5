from collections.abc import Sequence

from pyengine.native.graph import Floats
from pyengine.native.plan import Plan
from pyengine.native.state import Segment

HAS_OPENMP: bool

class Executor:
    """Runs a plan. It keeps the weights' memory alive and holds no state of any sequence."""

    def __init__(self, plan: Plan, threads: int, target: str | None = None) -> None: ...
    def step(self, segments: Sequence[Segment], inputs: Sequence[Floats] = ()) -> list[Floats]:
        """Advance each segment's sequence, in one call without the GIL.

        Returns each of the plan's outputs, with one row for each wanted token, in the segments'
        order. The arrays are valid until the next step. `inputs` has one array for each of the
        plan's inputs, with one row for each token.
        """

    def interrupt(self) -> None:
        """From any thread: make the step under way raise InterruptedError.

        Pages stay right up to each segment's `position`; recurrent state is spoilt.
        """

    def profile(self) -> list[float]:
        """Seconds spent in each of the plan's phases since the last call."""
