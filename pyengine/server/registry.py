"""The server's models: found by name, loaded on first use, and unloaded when room is short."""

import asyncio
import gc
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

from pyengine.server import heap
from pyengine.server.errors import ApiError
from pyengine.server.served import Served, Turn

log = logging.getLogger(__name__)

T = TypeVar("T")

_TIMER_SECONDS = 0.02  # by which a timer may be early


class Registry:
    """Only the event loop's thread changes it.

    Models that must be loaded go in order. One that needs the room of a busy model holds back that
    model's new requests, so no request waits for ever and none is cut short.
    """

    def __init__(
        self, models: Sequence[Served], room: float = math.inf, *, any_name: bool = False
    ) -> None:
        """`room` is the bytes for all shares. With `any_name`, every name means the first model."""
        self.models = models
        self.loads = 0
        self._room = room
        self._any_name = any_name
        self._changing = asyncio.Lock()  # held to load or unload
        self._became_idle = asyncio.Event()
        self._expiring: set[asyncio.Task[None]] = set()
        # A thread of its own, so that a load never waits behind the tokenizing of requests.
        self._loader = ThreadPoolExecutor(1, "pyengine loader")

    def find(self, name: str | None, kind: str | None = None) -> Served:
        """Without a name, the first model of this kind, or else the first of all."""
        if not name or self._any_name:
            suited = (served for served in self.models if served.info.kind == kind)
            return next(suited, self.models[0])
        for served in self.models:
            if tagged(served.name) == tagged(name) or served.alias == name:
                return served
        names = ", ".join(repr(served.name) for served in self.models)
        message = f"there is no model {name!r:.200}; this server has {names}"
        raise ApiError(404, message, "model", "model_not_found")

    @contextmanager
    def turn(self, served: Served, keep_seconds: float | None = None) -> Iterator[Turn]:
        """Await the result for the model, which then stays loaded until the block ends."""
        turn = asyncio.get_running_loop().create_future()
        served.waiting.add(turn)
        served.keep_seconds = keep_seconds
        if served.model and not served.leaving:
            self._admit(served)
        elif served.admission is None:
            served.admission = asyncio.create_task(self._load_and_admit(served))
        try:
            yield turn
        finally:
            served.waiting.discard(turn)
            served.users.discard(turn)
            served.last_used = time.monotonic()
            if not served.users:
                self._became_idle.set()
                self._set_expiry(served)

    async def release(self, served: Served) -> None:
        """Unload a model now, or as soon as the requests that it has are done."""
        served.keep_seconds = 0
        if not served.users:
            await self._unload_if_expired(served)

    def close(self) -> None:
        self._loader.shutdown()
        for served in self.models:
            if served.model:
                served.model.close()

    def _admit(self, served: Served) -> None:
        assert served.model
        for turn in self._take_waiting(served):
            served.users.add(turn)
            turn.set_result(served.model)

    def _take_waiting(self, served: Served) -> list[Turn]:
        turns = [turn for turn in served.waiting if not turn.cancelled()]
        served.waiting.clear()
        return turns

    async def _load_and_admit(self, served: Served) -> None:
        try:
            async with self._changing:
                if served.model is None and await self._make_room(served):
                    await self._load(served)
                if served.model:
                    self._admit(served)
                    self._set_expiry(served)  # in case that all who asked for it have left
        except Exception as error:
            log.error("%s could not be loaded: %s", served.name, error)  # paths are not for clients
            message = f"the model {served.name!r} could not be loaded; the server's log says why"
            for turn in self._take_waiting(served):
                turn.set_exception(ApiError(503, message, code="model_not_loaded"))
        finally:
            served.admission = None

    async def _make_room(self, wanted: Served) -> bool:
        """Returns False if all who wanted the model have left meanwhile."""
        while True:
            in_the_way = self._in_the_way(wanted) if wanted.waiting else []
            for served in self.models:
                served.leaving = served in in_the_way
                if served.model and not served.leaving:
                    self._admit(served)
            if not in_the_way:
                return bool(wanted.waiting)
            if any(served.users for served in in_the_way):
                self._became_idle.clear()
                await self._became_idle.wait()
            else:
                await self._unload(in_the_way[-1])

    def _in_the_way(self, wanted: Served) -> list[Served]:
        """Busy models are the first to stay, and then those that were used last."""
        loaded = [served for served in self.models if served.model]
        loaded.sort(
            key=lambda served: (bool(served.users), not served.leaving, served.last_used),
            reverse=True,
        )
        room = self._room - wanted.share
        in_the_way = []
        for served in loaded:
            if served.share <= room:
                room -= served.share
            else:
                in_the_way.append(served)
        return in_the_way

    async def _load(self, served: Served) -> None:
        assert served.load
        served.model = await self._on_loader(served.load)
        served.info = served.model.info
        self.loads += 1

    async def _unload(self, served: Served) -> None:
        if model := served.model:
            served.model = None
            await self._on_loader(model.close)
            await self._on_loader(gc.collect)  # a tokenizer in a cycle would stay for long
            await self._on_loader(heap.trim)
            log.info("Unloaded %s", served.name)

    async def _on_loader(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._loader.submit(work))

    def _set_expiry(self, served: Served) -> None:
        def expire() -> None:
            task = asyncio.create_task(self._unload_if_expired(served))
            self._expiring.add(task)  # the event loop holds tasks only weakly
            task.add_done_callback(self._expiring.discard)

        if served.expiry:
            served.expiry.cancel()
        if served.keep_seconds is not None:
            served.expiry = asyncio.get_running_loop().call_later(served.keep_seconds, expire)

    async def _unload_if_expired(self, served: Served) -> None:
        async with self._changing:
            if not (served.users or served.waiting) and served.seconds_left < _TIMER_SECONDS:
                await self._unload(served)


def tagged(name: str) -> str:
    """To Ollama's clients, a name without a tag has the tag "latest"."""
    return name if ":" in name else f"{name}:latest"
