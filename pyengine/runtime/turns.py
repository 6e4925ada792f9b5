"""Who runs, who waits, and who gives way when there is no room.

A call is all the requests of one owner. The call that has the fewest running goes first, so a
short chat does not wait for a long batch. A call that has had nothing yet may displace others.
The oldest request is never displaced by a younger one, so it ends, and nobody waits for ever.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import count, islice

from pyengine.runtime.insets import cache_keys
from pyengine.runtime.prefixes import Saved
from pyengine.runtime.request import Request
from pyengine.runtime.runner import MOST_LOGIT_ROWS
from pyengine.runtime.sharing import Sharing
from pyengine.runtime.state import CacheKeys, State

MOST_RUNNING_PER_CALL = MOST_LOGIT_ROWS  # so that each can have a token in every step
MOST_RUNNING = 2 * MOST_RUNNING_PER_CALL
SHORTEST_TURN = 4  # steps from a request's start until a newcomer may displace it


@dataclass(eq=False)
class Call:
    waiting_since: int  # a ticket from when it arrived, or when a request last started or ended
    waiting: deque[Entry] = field(default_factory=deque)
    running: int = 0


class Entry:
    """A request in the scheduler. Its state is empty while it waits."""

    def __init__(self, request: Request, call: Call, state: State) -> None:
        self.request = request
        self.call = call
        self.state = state
        self.outputs = (request.output, *request.side_outputs)
        self._given_length = len(request.tokens)
        self.ticket: int | None = None  # from its first start; the lower, the older
        self.started_at = self.stepped_at = 0  # numbers of steps
        # What sharing its state takes.
        self.sharing = Sharing(request.cache_scope, [*request.boundaries, len(request.tokens)])
        self.prompt = cache_keys((), ())  # all that it had when it last started
        self.resumed = 0  # how much of that was cached
        self.computed = 0  # the length of its state, less any steps in flight
        self.marks: set[int] = set()  # lengths at which to keep its state for others
        self.saved = Saved()

    @property
    def backlog(self) -> int:
        return len(self.request.tokens) - self.state.length

    @property
    def is_replying(self) -> bool:
        return self.backlog <= 1 and len(self.request.tokens) > self._given_length

    @property
    def seniority(self) -> int:
        return self.call.waiting_since if self.ticket is None else self.ticket

    def cache_keys(self) -> CacheKeys:
        return cache_keys(self.request.tokens, self.request.insets)


class Turns:
    def __init__(self) -> None:
        self.running: list[Entry] = []  # in the order in which they started
        self._calls: dict[int, Call] = {}  # by the identity of the owner
        self._tickets = count()

    def __bool__(self) -> bool:
        return bool(self._calls)

    def entries(self) -> list[Entry]:
        return [*self.running, *(each for call in self._calls.values() for each in call.waiting)]

    def add(self, request: Request, state: State) -> None:
        call = self._calls.setdefault(id(request.owner), Call(next(self._tickets)))
        call.waiting.append(Entry(request, call, state))

    def next_in_line(self) -> list[Entry]:
        """The waiting requests that might start now, in the order of their right to."""
        places = [
            (call.running + index, entry.seniority, entry)
            for call in self._calls.values()
            for index, entry in enumerate(
                islice(call.waiting, MOST_RUNNING_PER_CALL - call.running)
            )
        ]
        places.sort(key=lambda place: place[:2])
        return [entry for _, _, entry in places]

    def start(self, entry: Entry, step: int) -> None:
        entry.ticket = entry.seniority
        entry.started_at = step
        entry.call.waiting.remove(entry)
        entry.call.running += 1
        entry.call.waiting_since = next(self._tickets)
        self.running.append(entry)

    def pause(self, entry: Entry) -> None:
        self.running.remove(entry)
        entry.call.running -= 1
        entry.call.waiting.appendleft(entry)

    def remove(self, entry: Entry) -> None:
        call = entry.call
        if entry in self.running:
            self.pause(entry)
        call.waiting.remove(entry)
        call.waiting_since = next(self._tickets)
        if not call.running and not call.waiting:
            del self._calls[id(entry.request.owner)]

    def may_displace(self, entry: Entry) -> bool:
        first_of_call = not entry.call.running and entry is entry.call.waiting[0]
        return first_of_call and (entry.ticket is None or self._is_oldest(entry))

    def displaceable_by(self, entry: Entry, step: int) -> Iterator[Entry]:
        """Who would give way to a waiting request, in order."""
        if not self.may_displace(entry):
            return iter(())
        if self._is_oldest(entry):
            return _in_order_of_giving_way(self.running)
        had_a_turn = (e for e in self._all_but_oldest() if step - e.started_at >= SHORTEST_TURN)
        return _in_order_of_giving_way(had_a_turn)

    def first_to_give_way(self) -> Entry | None:
        """When those that run outgrow the memory. None if only one runs."""
        return next(_in_order_of_giving_way(self._all_but_oldest()), None)

    def _is_oldest(self, entry: Entry) -> bool:
        return all(entry.seniority < other.seniority for other in self.running)

    def _all_but_oldest(self) -> list[Entry]:
        oldest = min(self.running, key=lambda each: each.seniority, default=None)
        return [each for each in self.running if each is not oldest]


def _in_order_of_giving_way(entries: Iterable[Entry]) -> Iterator[Entry]:
    """The latest request of the call that runs the most. Of equal calls, the one that ran first."""
    by_call: dict[Call, list[Entry]] = {}
    for entry in entries:
        by_call.setdefault(entry.call, []).append(entry)
    gone: Counter[Call] = Counter()
    while calls := [call for call, left in by_call.items() if left]:
        call = max(calls, key=lambda each: each.running - gone[each])
        gone[call] += 1
        yield by_call[call].pop()
