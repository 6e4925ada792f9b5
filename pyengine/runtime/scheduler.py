"""Continuous batching: every call on a model shares its steps."""

from __future__ import annotations

import math
import os
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, NamedTuple

from pyengine.native import Segment
from pyengine.native.graph import Floats
from pyengine.runtime.batching import Batcher, StepContents
from pyengine.runtime.engine import engine
from pyengine.runtime.insets import check_insets
from pyengine.runtime.prefixes import PrefixCache
from pyengine.runtime.request import Request, without_frames
from pyengine.runtime.reuse import Reuse
from pyengine.runtime.runner import StepRunner
from pyengine.runtime.speculation import MOST_DRAFTED, StepCosts
from pyengine.runtime.state import Pool, State, state_bytes
from pyengine.runtime.turns import MOST_RUNNING, Entry, Turns

if TYPE_CHECKING:
    from pyengine.runtime.store import PrefixStore


class _Flight(NamedTuple):
    """A step that the runner has been given."""

    batch: StepContents
    awaiting: set[Entry]  # those that cannot take another step before this one lands
    timed_from: float | None  # for a decode step that has the runner to itself


class Scheduler:
    """Admits, steps and retires requests. All but `submit` is for the engine thread."""

    def __init__(
        self, runner: StepRunner, limit: float, prefix_budget: float, store: PrefixStore | None
    ) -> None:
        """`limit` bounds the bytes of all state, and `prefix_budget` those kept for later."""
        self.runner = runner
        self.costs = StepCosts()
        self._prefixes = PrefixCache(prefix_budget)
        self.pool = Pool(limit, self._prefixes.evict, runner.allocator)
        self._reuse = Reuse(self._prefixes, store, self.pool)
        self._batcher = Batcher(runner.rows, stateless=not runner.layout.block_bytes)
        self._refusal: Exception | None = None
        self._forget_requests()

    def submit(self, requests: Sequence[Request]) -> None:
        owner = object()
        for request in requests:
            request.on_cancel = self._notice_cancellation
            if request.owner is None:
                request.owner = owner
        engine.post(partial(self._enter, requests))

    def close(self, refusal: Exception) -> None:
        """End all requests, present and future, with this error."""
        self._refusal = refusal
        self._fail_all(refusal)
        while self._prefixes.evict():
            pass

    def _forget_requests(self) -> None:
        self._process = os.getpid()
        self._turns = Turns()
        self._flights: deque[_Flight] = deque()
        self._long_step: list[Request] = []
        self._posted = self._may_admit = self._cancellations = False

    def _notice_cancellation(self) -> None:
        self._cancellations = True
        stepping = self._long_step
        if stepping and all(request.cancelled for request in stepping):
            self.runner.interrupt()

    def _enter(self, requests: Sequence[Request]) -> None:
        if self._process != os.getpid():  # what was under way at a fork is the parent's
            self._forget_requests()
        for request in requests:
            if self._refusal or request.complete or request.cancelled:
                request.end(self._refusal)
            else:
                self._turns.add(request, State(self.runner.layout, self.pool))
        self._may_admit = True
        if not self._posted:
            self._work()

    def _work(self) -> None:
        """One round, after which other jobs of the engine get their turn."""
        try:
            if self._cancellations:
                self._drop_cancelled()
            if self._may_admit or not self._turns.running:
                self._admit()
            if self._turns.running:
                self._step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._fail_all(without_frames(error))
        self._posted = bool(self._turns)
        if self._posted:
            engine.post(self._work)

    # Admission

    def _admit(self) -> None:
        self._may_admit = False
        full = False
        shortest_refused = math.inf  # of those that may displace others
        for entry in self._turns.next_in_line():
            may_displace = self._turns.may_displace(entry)
            length = len(entry.request.tokens)
            if full and not (may_displace and length < shortest_refused):
                continue
            if self._make_room_for(entry):
                self._start(entry)
                continue
            full = True
            if may_displace:
                shortest_refused = length
                self._may_admit = True  # in a few steps others will have had their turn

    def _make_room_for(self, entry: Entry) -> bool:
        displaced = self._displaced_by(entry)
        if displaced and self._flights:  # only state that is at rest can be kept as a prefix
            self._land_all()
            displaced = self._displaced_by(entry)
        for other in displaced or ():
            self._preempt(other)
        return displaced is not None

    def _displaced_by(self, entry: Entry) -> list[Entry] | None:
        """Who must give way for a request to fit, or None if it has to wait."""
        staying = list(self._turns.running)
        displaced = []
        displaceable = self._turns.displaceable_by(entry, self._batcher.steps)
        while not self._fits(entry, staying):
            if (other := next(displaceable, None)) is None:
                return None
            staying.remove(other)
            displaced.append(other)
        return displaced

    def _fits(self, newcomer: Entry, others: list[Entry]) -> bool:
        """Alone, any request may try."""
        if not others:
            return True
        if not self.runner.layout.block_bytes:  # an encoder's texts hold nothing
            return len(others) < MOST_RUNNING
        lengths = [len(each.request.tokens) for each in (newcomer, *others)]
        needed = sum(state_bytes(self.runner.layout, each, self.runner.rows) for each in lengths)
        return len(others) < MOST_RUNNING and needed <= self.pool.capacity

    def _start(self, entry: Entry) -> None:
        request = entry.request
        runner = self.runner
        try:
            runner.prepare(entry.outputs)
            check_insets(request.insets, len(request.tokens), runner.rows, runner.given_width)
        except ValueError as error:
            self._end(entry, without_frames(error))
            return
        if self._reuse.resume(entry, self._turns.running):
            self._turns.start(entry, self._batcher.steps)
            request.start(entry.state.length)

    # Steps

    def _step(self) -> None:
        try:
            while ready := self._ready():
                streaming = any(each.is_replying for each in self._turns.running)
                batch = self._batcher.next_batch(ready, streaming=streaming)
                if all(entry.request.cancelled for entry in batch.segments):
                    self._cancellations = True
                    return
                self._launch(batch)
        except OSError as shortage:
            self._relieve(shortage)
        else:
            self._land()

    def _ready(self) -> list[Entry]:
        """Who may join another step now. Streams are dealt out evenly, a group for each stage."""
        running = self._turns.running
        stages = self.runner.stages
        if stages == 1:
            return [] if self._flights else running
        streams = sum(each.backlog <= 1 for each in running)
        # A spare chunk keeps the first stage busy, but a spare group would read the weights again.
        if len(self._flights) >= (stages if streams else stages + 1):
            return []
        away = {entry for flight in self._flights for entry in flight.awaiting}
        free = [each for each in running if each not in away]
        group = sorted((each for each in free if each.backlog == 1), key=lambda e: e.stepped_at)
        return group[: math.ceil(streams / stages)] + [each for each in free if each.backlog > 1]

    def _launch(self, batch: StepContents) -> None:
        """Steps finish in order, so a prompt's next chunk may follow before this one has landed."""
        timed_from = perf_counter() if batch.decoding and not self._flights else None
        self.runner.launch(list(batch.segments.values()))
        awaiting = set()
        for entry, segment in batch.segments.items():
            entry.state.advance(segment)
            if segment.wanted or min(entry.marks, default=math.inf) <= entry.state.length:
                awaiting.add(entry)
        self._flights.append(_Flight(batch, awaiting, timed_from))

    def _land(self) -> None:
        batch, _, timed_from = self._flights.popleft()
        outputs = self._outputs_of(batch)
        if outputs is None:
            return
        if timed_from is None:
            self.costs.record(0, 0.0)  # no decode step with the runner to itself, so untimed
        else:
            self.costs.record(len(outputs[0]), perf_counter() - timed_from)
        self.runner.verify()  # nothing from a half-rewritten file may be delivered or kept
        first = 0
        for entry, segment in batch.segments.items():
            self._deliver(
                entry, segment, [rows[first : first + segment.wanted] for rows in outputs]
            )
            first += segment.wanted

    def _land_all(self) -> None:
        while self._flights:
            self._land()

    def _outputs_of(self, batch: StepContents) -> list[Floats] | None:
        """None if the step was interrupted. Short ones are left to finish, for their state."""
        segments = batch.segments
        if len(segments) > 1 or any(len(s.tokens) > 1 + MOST_DRAFTED for s in segments.values()):
            self._long_step = [entry.request for entry in segments]
        try:
            return self.runner.land(batch.outputs)
        except InterruptedError:
            for entry, segment in segments.items():
                entry.state.truncate(segment.position)
                entry.computed = entry.state.length
            self._cancellations = True
            return None
        finally:
            self._long_step = []

    def _deliver(self, entry: Entry, segment: Segment, outputs: list[Floats]) -> None:
        request = entry.request
        state = entry.state
        entry.computed = segment.position + len(segment.tokens)
        if entry.computed < state.length:  # its next chunk is in flight
            return
        try:
            if segment.wanted:
                rows, *side_rows = outputs
                if side_rows:
                    named = dict(zip(request.side_outputs, side_rows, strict=True))
                    request.receive_side_outputs(segment, named)
                request.receive(state, segment, rows)
        except Exception as error:
            self._end(entry, without_frames(error))
            return
        if self._reuse.after_step(entry, segment.position):
            self._may_admit = True
        if request.complete:
            self._reuse.keep(entry)
            self._end(entry)

    # Giving way and ending

    def _relieve(self, shortage: OSError) -> None:
        """A step lacks memory, and no prefix is left to evict."""
        running = self._turns.running
        if self._flights:  # which may end requests, and so make room
            self._land_all()
        elif any(entry.state.drop_bookmark() for entry in running):
            pass  # going back will be slower, and give the same result
        elif entry := self._turns.first_to_give_way():
            self._preempt(entry)
            self._may_admit = False  # it waits until another has ended
        else:
            problem = (
                f"No memory for the state of {len(running[0].request.tokens)} tokens "
                f"({shortage.strerror}). Use a shorter prompt or kv_type='Q8_0', or allow more "
                "memory."
            )
            self._end(running[0], MemoryError(problem))

    def _preempt(self, entry: Entry) -> None:
        """Make it wait. What it has to compute again will be the same to the bit."""
        self._reuse.keep(entry)
        entry.state.clear()
        self._turns.pause(entry)

    def _drop_cancelled(self) -> None:
        self._cancellations = False
        if any(entry.request.cancelled for entry in self._turns.running):
            self._land_all()
        in_flight = {entry for flight in self._flights for entry in flight.batch.segments}
        for entry in self._turns.entries():
            if entry.request.cancelled and entry not in in_flight:
                self._reuse.keep(entry)
                self._end(entry)

    def _end(self, entry: Entry, error: BaseException | None = None) -> None:
        entry.state.clear()
        self._turns.remove(entry)
        self._may_admit = True
        entry.request.end(error)

    def _fail_all(self, error: BaseException) -> None:
        for flight in self._flights:  # they must still land, or the stages would be out of step
            flight.batch.segments.clear()
        for entry in self._turns.entries():
            self._end(entry, error)
