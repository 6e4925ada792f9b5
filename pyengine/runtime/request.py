"""A sequence that the scheduler advances, and how other threads wait for it."""

from __future__ import annotations

import os
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias

from pyengine.errors import Error

if TYPE_CHECKING:
    from pyengine.native import Segment
    from pyengine.native.graph import Floats
    from pyengine.runtime.insets import Inset
    from pyengine.runtime.state import State

Output: TypeAlias = str  # a name that the runner knows, such as "logits" or "hidden"

FORKED = "This call was under way when the process forked; it goes on in the parent."


class Signal:
    """Wakes whoever waits for a condition, and costs next to nothing while nobody does.

    It holds no lock, so a finalizer or a fork cannot find it taken.
    """

    def __init__(self) -> None:
        self._waiters: list[Callable[[], object]] = []

    def send(self) -> None:
        for _ in range(len(self._waiters)):
            self._waiters.pop(0)()

    def wait(self, ready: Callable[[], bool]) -> None:
        while not ready():
            sleep = threading.Lock()
            sleep.acquire()
            self._waiters.append(sleep.release)
            # In slices, since Ctrl-C does not interrupt a lock on every system.
            while not ready() and not sleep.acquire(timeout=0.2):
                pass

    async def wait_async(self, ready: Callable[[], bool]) -> None:
        import asyncio

        loop = asyncio.get_running_loop()
        event = asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed meanwhile
                loop.call_soon_threadsafe(event.set)

        while not ready():
            event.clear()
            self._waiters.append(wake)
            if not ready():
                await event.wait()


class Request(ABC):
    """`tokens` are all that are known so far; outputs are needed from position `next_wanted` on.

    Only the engine thread changes a request once it is submitted, but for `cancel`.
    """

    output: Output = "logits"
    side_outputs: tuple[Output, ...] = ()  # from the same steps, for `receive_side_outputs`
    insets: Sequence[Inset] = ()  # the parts of the prompt that are not causal text, in order
    token_types: Sequence[int] = ()  # for an encoder, which text of a pair each token is of
    boundaries: Sequence[int] = ()  # where the prompt's messages end
    cache_scope: str | None = None  # state is shared only among requests of one scope
    owner: object = None  # requests of one owner share a turn; by default, those of one `submit`

    def __init__(self, tokens: Sequence[int], next_wanted: int, cache: bool) -> None:
        self.tokens = list(tokens)
        self.next_wanted = next_wanted
        self.cache = cache
        self.complete = False  # it needs no more outputs
        self.cancelled = False
        self.on_cancel: Callable[[], None] | None = None
        self.error: BaseException | None = None
        self.ending = Signal()
        self._ended = False
        self._process = os.getpid()

    def start(self, cached_tokens: int) -> None:  # noqa: B027
        """Called when it gets its state, and again if it had to give that up for a while."""

    def draft(self, rows: int) -> Sequence[int]:
        """Guesses at the tokens to come, worth adding to a step that has `rows` already."""
        return ()

    def receive_side_outputs(self, segment: Segment, rows: Mapping[Output, Floats]) -> None:  # noqa: B027
        """Called just before `receive`, for the same tokens."""

    @abstractmethod
    def receive(self, state: State, segment: Segment, rows: Floats) -> None:
        """Take the outputs of the segment's wanted tokens."""

    def end(self, error: BaseException | None = None) -> None:
        self.error = error
        self.on_cancel = None
        self._ended = True
        self.ending.send()

    def has_ended(self) -> bool:
        if not self._ended and self._process != os.getpid():
            raise Error(FORKED)
        return self._ended

    def cancel(self) -> None:
        """From any thread, without blocking."""
        self.cancelled = True
        if (notify := self.on_cancel) is not None:
            notify()


def without_frames(error: BaseException) -> BaseException:
    """With its traceback as text. Frames would hold a step's state for as long as it is kept."""
    error.add_note("On the engine thread:\n" + "".join(traceback.format_exception(error)).rstrip())
    error.__traceback__ = error.__cause__ = error.__context__ = None
    return error
