"""The scheduler with several steps under way, one for each rank to work on."""

from __future__ import annotations

from collections import deque
from time import perf_counter
from typing import NamedTuple

from pyengine.runtime.pipeline.stages import LastStage
from pyengine.runtime.request import Output
from pyengine.runtime.scheduler import Batch, Running, Scheduler


class _Flight(NamedTuple):
    awaiting: Batch  # the segments whose sequences cannot go on without their outputs
    output: Output
    timed_from: float | None  # for a decode step that had the ring to itself


class PipelineScheduler(Scheduler):
    """Ranks take steps in order, so a segment that wants no output is as good as done once sent.

    That is how the chunks of one prompt follow each other through the stages.
    """

    runner: LastStage

    def _forget_requests(self) -> None:
        super()._forget_requests()
        self._flights: deque[_Flight] = deque()

    def _step(self) -> None:
        try:
            while ready := self._ready():
                self._launch(ready)
        except OSError as shortage:
            if self._flights:  # which may end requests, and so make room
                self._land_all()
            else:
                self._make_room(shortage)
        else:
            self._land()

    def _ready(self) -> list[Running]:
        """Who may join another step now. Streams are dealt out evenly, a group for each rank."""
        ranks = self.runner.ring.size
        streams = [each for each in self._running if each.backlog == 1]
        # A spare chunk keeps the first rank busy, but a spare group would read the weights again.
        if len(self._flights) >= (ranks if streams else ranks + 1):
            return []
        away = {running for flight in self._flights for running in flight.awaiting}
        group = [each for each in streams if each not in away][: -(-len(streams) // ranks)]
        return group + [each for each in self._running if each.backlog > 1 and each not in away]

    def _launch(self, ready: list[Running]) -> None:
        batch, decoding = self._next_batch(ready)
        timed_from = perf_counter() if decoding and not self._flights else None
        self.runner.launch(list(batch.values()))
        awaiting = {running: segment for running, segment in batch.items() if segment.wanted}
        self._flights.append(_Flight(awaiting, next(iter(batch)).request.output, timed_from))
        for running, segment in batch.items():
            if not segment.wanted:
                running.state.length += len(segment.tokens)
                self._keep_for_later(running, segment)

    def _land(self) -> None:
        awaiting, output, timed_from = self._flights.popleft()
        rows = self.runner.land(output)
        if timed_from is not None:
            self.costs.record(len(rows), perf_counter() - timed_from)
        self._deliver(awaiting, rows)

    def _land_all(self) -> None:
        while self._flights:
            self._land()

    def _drop_cancelled(self) -> None:
        self._land_all()  # only state that is at rest can be kept as a prefix
        super()._drop_cancelled()

    def _fail_all(self, error: BaseException) -> None:
        super()._fail_all(error)
        for flight in self._flights:
            flight.awaiting.clear()
