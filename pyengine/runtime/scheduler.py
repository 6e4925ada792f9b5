"""Continuous batching: every call on a model shares its steps."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Sequence
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from pyengine.native import PAGE_TOKENS, Segment
from pyengine.native.graph import Floats
from pyengine.runtime.engine import engine
from pyengine.runtime.prefixes import (
    LONG_PROMPT,
    WORTH_SHARING,
    PrefixCache,
    shared_length,
    snapshot_marks,
)
from pyengine.runtime.request import Request, without_frames
from pyengine.runtime.runner import MOST_LOGIT_ROWS, Runner
from pyengine.runtime.speculation import MOST_DRAFTED, StepCosts
from pyengine.runtime.state import Pool, State, Tokens, state_bytes

if TYPE_CHECKING:
    from pyengine.runtime.store import PrefixStore

MOST_RUNNING = MOST_LOGIT_ROWS  # so that each can have a token in every step
ROWS_BESIDE_STREAMS = 32  # of prefill, in a step that streams are waiting for
_STEPS_PER_CHECK = 16  # of the model's files, which are also checked at each request's two ends


class Running:
    def __init__(self, request: Request, state: State, prompt: Tokens, marks: set[int]) -> None:
        self.request, self.state, self.prompt = request, state, prompt
        self.resumed = state.length  # how much of the prompt was cached
        self.marks = marks  # lengths at which to keep its state for others

    @property
    def backlog(self) -> int:
        return len(self.request.tokens) - self.state.length


Batch: TypeAlias = dict[Running, Segment]


class Scheduler:
    """Admits, steps and retires requests. All but `submit` is for the engine thread."""

    def __init__(
        self, runner: Runner, limit: float, prefix_budget: float, store: PrefixStore | None
    ) -> None:
        """`limit` bounds the bytes of all state, and `prefix_budget` those kept for later."""
        self.runner = runner
        self.costs = StepCosts()
        self._prefixes = PrefixCache(prefix_budget)
        self.pool = Pool(limit, self._prefixes.evict, runner.new_block)
        self._store = store
        self._refusal: Exception | None = None
        self._steps = 0
        self._forget_requests()

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.on_cancel = self._notice_cancellation
        engine.post(partial(self._enter, requests))

    def close(self, refusal: Exception) -> None:
        """End all requests, present and future, with this error."""
        self._refusal = refusal
        self._fail_all(refusal)
        while self._prefixes.evict():
            pass

    def _forget_requests(self) -> None:
        self._process = os.getpid()
        self._waiting: deque[Request] = deque()
        self._running: list[Running] = []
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
                self._waiting.append(request)
        self._may_admit = True
        if not self._posted:
            self._turn()

    def _turn(self) -> None:
        try:
            if self._cancellations:
                self._drop_cancelled()
            if self._may_admit or not self._running:
                self._admit()
            if self._running:
                self._step()
        except BaseException as error:  # a panic in a Rust library is no Exception
            self._fail_all(without_frames(error))
        self._posted = bool(self._running or self._waiting)
        if self._posted:
            engine.post(self._turn)

    def _drop_cancelled(self) -> None:
        self._cancellations = False
        for running in [each for each in self._running if each.request.cancelled]:
            self._retire(running)
        waiting, self._waiting = self._waiting, deque()
        for request in waiting:
            if request.cancelled:
                request.end()
            else:
                self._waiting.append(request)
        self._may_admit = True

    def _fail_all(self, error: BaseException) -> None:
        for request in [*(each.request for each in self._running), *self._waiting]:
            request.end(error)
        self._running.clear()
        self._waiting.clear()

    # Admission

    def _admit(self) -> None:
        self.runner.verify()
        self._may_admit = False
        postponed: list[Request] = []
        while self._waiting and len(self._running) + len(postponed) < MOST_RUNNING:
            request = self._waiting[0]
            if self._running and not self._has_room(request):
                break
            if not self._start(request):
                postponed.append(request)
            self._waiting.popleft()
        self._waiting.extendleft(reversed(postponed))

    def _has_room(self, newcomer: Request) -> bool:
        layout, rows = self.runner.layout, self.runner.rows
        requests = [newcomer, *(each.request for each in self._running)]
        needed = sum(state_bytes(layout, len(request.tokens), rows) for request in requests)
        return needed <= self.pool.capacity

    def _start(self, request: Request) -> bool:
        """Give a request its state, unless another is about to compute much of its prompt."""
        state, prompt = State(self.runner.layout, self.pool), np.array(request.tokens, np.int32)
        marks: set[int] = set()
        if request.cache:
            reusable = prompt[: request.next_wanted]
            seen_before = self._prefixes.resume(state, reusable)
            if self._follows_another(reusable, state.length):
                return False
            if self._store:
                self._store.resume(state, reusable, self.pool)
            stored = self._store is not None
            marks = snapshot_marks(
                state.layout, state.length, len(prompt), request.boundaries, stored=stored
            )
            if seen_before >= state.length + WORTH_SHARING:  # two prompts part here; more may
                marks.add(seen_before)
        request.start(state.length)
        self._running.append(Running(request, state, prompt, marks))
        return True

    def _follows_another(self, tokens: Tokens, cached: int) -> bool:
        for other in self._running:
            if other.request.cache and other.state.length < len(other.prompt):
                shared = shared_length(other.prompt, tokens)
                if shared >= cached + WORTH_SHARING and shared > other.state.length:
                    other.marks.add(shared)
                    return True
        return False

    # Steps

    def _step(self) -> None:
        try:
            batch, decoding = self._next_batch(self._running)
        except OSError as shortage:
            self._make_room(shortage)
            return
        started = perf_counter()
        rows = self._run(batch)
        if rows is not None:
            self.costs.record(len(rows) if decoding else 0, perf_counter() - started)
            self._deliver(batch, rows)

    def _next_batch(self, ready: list[Running]) -> tuple[Batch, bool]:
        """A step's segments, and whether all are decoding. OSError means a lack of memory."""
        self._steps += 1
        if self._steps % _STEPS_PER_CHECK == 0:
            self.runner.verify()
        output = ready[self._steps % len(ready)].request.output
        peers = [each for each in ready if each.request.output == output]
        streams = sum(each.backlog == 1 for each in peers)
        if streams == len(peers):
            return self._decode_batch(self._drafts(peers)), True
        return self._mixed_batch(peers, streams), False

    def _drafts(self, streams: list[Running]) -> dict[Running, Sequence[int]]:
        drafts, rows = {}, len(streams)
        for running in streams:
            drafts[running] = draft = running.request.draft(rows)
            rows += len(draft)
        return drafts

    def _decode_batch(self, drafts: dict[Running, Sequence[int]]) -> Batch:
        batch = {}
        for running, draft in drafts.items():
            tokens = [running.request.tokens[-1], *draft]
            batch[running] = running.state.segment(tokens, len(tokens), tentative=bool(draft))
        return batch

    def _mixed_batch(self, peers: list[Running], streams: int) -> Batch:
        """Streams go first. The oldest prompt and the shortest take turns to go next."""
        oldest_first = self._steps % 2
        peers.sort(key=lambda each: min(each.backlog, 2) if oldest_first else each.backlog)
        room = self.runner.rows
        if any(each.backlog == 1 for each in self._running):
            room = min(room, streams + ROWS_BESIDE_STREAMS)
        outputs = MOST_LOGIT_ROWS if peers[0].request.output == "logits" else room
        batch = {}
        for running in peers:
            request, state = running.request, running.state
            end = min(len(request.tokens), state.length + room, request.next_wanted + outputs)
            if state.layout.recurrent_bytes:  # it can be kept only between steps
                end = min([end, *running.marks])
            if end > state.length:
                wanted = max(0, end - request.next_wanted)
                batch[running] = state.segment(request.tokens[state.length : end], wanted)
                room -= end - state.length
                outputs -= wanted
        return batch

    def _run(self, batch: Batch) -> Floats | None:
        """None if the step was interrupted. Short ones are left to finish, for their state."""
        segments = list(batch.values())
        if len(segments[-1].tokens) > 1 + MOST_DRAFTED or len(segments) > 1:
            self._long_step = [running.request for running in batch]
        try:
            if all(running.request.cancelled for running in batch):  # while it was being made
                self._cancellations = True
                return None
            return self.runner.step(segments, next(iter(batch)).request.output)
        except InterruptedError:
            for running in batch:
                if running.state.recurrent is not None:
                    self._preempt(running)
            self._cancellations = True
            return None
        finally:
            self._long_step = []

    def _deliver(self, batch: Batch, rows: Floats) -> None:
        for running, segment in batch.items():
            self._advance(running, segment, rows[: segment.wanted])
            rows = rows[segment.wanted :]

    def _advance(self, running: Running, segment: Segment, rows: Floats) -> None:
        request, state = running.request, running.state
        state.length += len(segment.tokens)
        try:
            if segment.wanted:
                request.receive(state, segment, rows)
        except Exception as error:
            self._running.remove(running)
            self._may_admit = True
            request.end(without_frames(error))
            return
        self._keep_for_later(running, segment)
        if request.complete:
            self.runner.verify()
            self._retire(running)

    def _keep_for_later(self, running: Running, segment: Segment) -> None:
        request, state = running.request, running.state
        if request.cache:
            if self._store:
                self.runner.verify()  # state from a half-rewritten file must not outlive us
                _save(self._store, running, segment.position)
            if running.marks and min(running.marks) <= state.length:
                running.marks = {mark for mark in running.marks if mark > state.length}
                self._prefixes.keep(state.snapshot(request.tokens))
                self._may_admit = True

    def _retire(self, running: Running) -> None:
        request = running.request
        if request.cache:
            self._prefixes.keep(running.state.snapshot(request.tokens))
        self._running.remove(running)
        self._may_admit = True
        request.end()

    def _preempt(self, running: Running) -> None:
        """Take its state away. Computed again later, it will be the same to the bit."""
        self._running.remove(running)
        self._waiting.appendleft(running.request)

    def _make_room(self, shortage: OSError) -> None:
        """No prefix is left to evict, so the youngest request waits until another has ended."""
        if len(self._running) > 1:
            self._preempt(self._running[-1])
            self._may_admit = False
            return
        request = self._running.pop().request
        problem = (
            f"No memory for the state of {len(request.tokens)} tokens ({shortage.strerror}). "
            "Use a shorter prompt or kv_type='Q8_0', or allow more memory."
        )
        request.end(MemoryError(problem))


def _save(store: PrefixStore, running: Running, before: int) -> None:
    """Write what the step from length `before` has completed."""
    state, tokens, end = running.state, running.request.tokens, len(running.prompt)
    if state.length // PAGE_TOKENS > before // PAGE_TOKENS:
        store.save(state, tokens)
        for mark in running.marks:
            held = mark == state.length if state.recurrent else mark <= state.length
            if held and mark % PAGE_TOKENS == 0:
                store.save(state, tokens, mark)
    if before < end <= state.length and end - running.resumed > LONG_PROMPT:
        store.save_tail(state, running.prompt)
