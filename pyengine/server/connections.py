"""Limits on connections, so that clients which go silent or stop reading cannot keep others out."""

import asyncio
import socket
import sys
from time import monotonic
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from pyengine.server.settings import Settings

MAX_CONNECTIONS = 512
# asyncio accepts this many connections before we see the first, and each takes a file descriptor.
ACCEPTED_AT_ONCE = 16
_WATCH_SECONDS = 0.5


class Connections:
    """The open connections of one server. A new one beyond the limit ends the longest idle one."""

    def __init__(self, settings: Settings) -> None:
        self.timeout = settings.client_timeout
        self.open: set[Connection] = set()
        self.idle_since: dict[Connection, float] = {}  # the longest idle first
        self._limit = max(MAX_CONNECTIONS, 2 * settings.max_queue)
        if sys.platform != "win32":
            import resource

            descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
            if descriptors != resource.RLIM_INFINITY:
                self._limit = min(self._limit, descriptors // 2)

    def add(self, connection: "Connection") -> None:
        self.open.add(connection)
        self.idle_since[connection] = monotonic()
        if len(self.open) > self._limit:
            next(iter(self.idle_since)).drop()

    def remove(self, connection: "Connection") -> None:
        self.open.discard(connection)
        self.idle_since.pop(connection, None)


class Connection(H11Protocol):
    """It is idle until a whole request has come, and again once that has been answered.

    uvicorn's other protocol, on httptools, would lose the body of a request that offers an upgrade
    to HTTP/2, as Java's client does.
    """

    def __init__(self, peers: Connections, *, app_state: dict[str, Any], **arguments: Any) -> None:
        super().__init__(app_state=app_state | {"connection": self}, **arguments)
        self._peers = peers
        self._unsent_bytes = 0
        self._last_read = monotonic()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watching = self.loop.call_later(_WATCH_SECONDS, self._watch)
        self._peers.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watching.cancel()
        self._peers.remove(self)
        super().connection_lost(exc)

    def on_request_complete(self) -> None:
        self._peers.idle_since.pop(self, None)

    def on_response_complete(self) -> None:
        if self in self._peers.open:
            self._peers.idle_since.pop(self, None)
            self._peers.idle_since[self] = monotonic()
        super().on_response_complete()

    def drop(self) -> None:
        self._peers.remove(self)
        self.transport.abort()

    def _watch(self) -> None:
        now = monotonic()
        unsent_bytes = self.transport.get_write_buffer_size()
        if unsent_bytes == 0 or unsent_bytes != self._unsent_bytes:
            self._last_read = now
        self._unsent_bytes = unsent_bytes
        waiting_since = self._last_read if unsent_bytes else self._peers.idle_since.get(self, now)
        if now - waiting_since > self._peers.timeout:
            self.drop()
        else:
            self._watching = self.loop.call_later(_WATCH_SECONDS, self._watch)


class Server(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        # asyncio has cut the system's queue of new connections to what it accepts at once.
        for listener in sockets or ():
            listener.listen(socket.SOMAXCONN)
