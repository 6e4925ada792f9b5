"""The life of one POST: its bounded body, its replies, its answer, and its client's leaving."""

import asyncio
import hashlib
import logging
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter
from starlette.requests import ClientDisconnect, Request
from starlette.types import Receive, Scope, Send

import pyengine
from pyengine.server.bodies import Body
from pyengine.server.encoding import SpooledList, encoded
from pyengine.server.errors import ApiError, Json, as_api_error, is_ollamas
from pyengine.server.fields import cache_labels
from pyengine.server.pictures import screened
from pyengine.server.served import Served
from pyengine.server.service import Service, check_file

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)
T = TypeVar("T")

CLIENT_LEFT = 499
# Sending an event takes a core from the model's threads, which all wait for the one that lost it.
EVENT_SECONDS = 0.04
_EVENTS = b"text/event-stream; charset=utf-8"
_LINES = b"application/x-ndjson"
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]
# Clients that differ in any of these never share cached prompts, even if the server needs no key.
_CALLER_HEADERS = ("authorization", "api-key", "x-api-key", "openai-organization", "openai-project")
_JSON_OBJECT = TypeAdapter(Json)


class Exchange:
    """What an endpoint works with. All that it starts is stopped when the request ends."""

    served: Served  # these two are set by `take_model`
    model: pyengine.Model

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service = service
        self.held = ExitStack()
        self.status = CLIENT_LEFT
        self.given: Json = {}  # the body, as the client wrote it
        self.last_event: Callable[[ApiError], Awaitable[None]] | None = None  # of a failed stream
        self._request = request
        self._path: str = request.scope["path"]
        self._send = send
        self._started = False
        self._streaming = False
        self._numbers = count()
        self._tasks: set[asyncio.Future[Any]] = set()
        self.held.callback(self._cancel_tasks)

    async def read(self) -> None:
        limit = self.service.max_body_bytes
        too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        count_bytes = self.held.enter_context(self.service.upload())
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
            count_bytes(len(body))
        self._request.state.connection.on_request_complete()
        self.given = _JSON_OBJECT.validate_json(body.removeprefix(BOM_UTF8))

    async def take_model(self, body: Body, keep_seconds: float | None = None) -> None:
        """Take a place in the queue and the body's model, which may first have to be loaded."""
        registry = self.service.registry
        self.served = registry.find(body.model, body.kind)
        self.held.enter_context(self.service.places(1))
        self.model = await self.held.enter_context(registry.turn(self.served, keep_seconds))
        check_file(self.model)

    def spawn(self, work: Awaitable[T]) -> asyncio.Future[T]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    async def unless_client_leaves(self, work: Awaitable[None]) -> None:
        working = self.spawn(work)
        leaving = self.spawn(self._disconnection())
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()

    async def start(
        self, begin: Callable[..., pyengine.Stream], prompt: object, options: Json
    ) -> pyengine.Stream:
        """Start a reply within the server's bounds, tokenizing off the event loop."""
        options = options | {"cache_scope": self._cache_scope()}
        if most := self.service.settings.max_reply_tokens:
            asked = options.get("max_tokens")
            options["max_tokens"] = most if asked is None else min(asked, most)
        return await asyncio.to_thread(begin, prompt, **options)

    def chat_stream(self, messages: list[Json], **options: Any) -> pyengine.Stream:
        """The one way from a request's messages to a model, for `start` to call."""
        return self.model.chat_stream(screened(messages, self.model.info.vision), **options)

    async def deltas(self, stream: pyengine.Stream) -> AsyncIterator[pyengine.Delta]:
        """A fast reply's deltas, merged into fewer. Neither its start nor its end is held up."""
        ending = self.spawn(stream)
        async for delta in stream.deltas:
            yield delta
            await asyncio.wait([ending], timeout=EVENT_SECONDS)

    async def finish(self, stream: pyengine.Stream) -> pyengine.Reply:
        reply = await stream
        self.service.metrics.count_reply(reply)
        return reply

    async def send_json(self, content: Json) -> None:
        spooled = self.held.enter_context(SpooledList())
        await spooled.extend([content])
        await self._send_spooled(b"", spooled, b"")

    async def send_list(self, head: Json, name: str, items: SpooledList) -> None:
        """Send the object `head`, with `items` as its last member."""
        closing = b"]}"
        await self._send_spooled(encoded(head | {name: []}).removesuffix(closing), items, closing)

    async def send_event(self, content: Json, label: str = "") -> None:
        # Some clients would take a character such as U+2028 for the end of the line.
        data = encoded(content, ensure_ascii=True)
        await self._stream(b"%sdata: %s\n\n" % (label.encode(), data))

    async def send_line(self, content: Json) -> None:
        await self._stream(encoded(content, ensure_ascii=True) + b"\n")

    async def send_named_event(self, name: str, fields: Json) -> None:
        content = fields | {"type": name, "sequence_number": next(self._numbers)}
        await self.send_event(content, f"event: {name}\n")

    async def end_events(self, marker: str | None = None) -> None:
        self.status = 200
        await self._stream(f"data: {marker}\n\n".encode() if marker else b"", more=False)

    async def fail(self, error: ApiError) -> None:
        if self._streaming and is_ollamas(self._path):
            await self.send_line({"error": error.message})
            await self.end_events()
        elif self._streaming:
            # The event's schema has the details at its top, but clients raise only on "error".
            await self.send_named_event("error", error.details() | {"error": error.details()})
            if self.last_event:
                await self.last_event(error)
            await self.end_events()
        elif not self._started:
            await error.response(self._path)(self._request.scope, self._request.receive, self._send)
        self.status = error.status

    def explain(self, error: Exception) -> ApiError:
        if isinstance(error, pyengine.ModelFileError):
            try:
                check_file(self.served.model)
            except ApiError as changed:
                return changed
        return as_api_error(error)

    def _cache_scope(self) -> str:
        headers = [self._request.headers.get(name) for name in _CALLER_HEADERS]
        servers_own = self.service.settings.defaults.get("cache_scope")
        return hashlib.sha256(encoded([servers_own, headers, cache_labels(self.given)])).hexdigest()

    def _forget(self, task: asyncio.Future[Any]) -> None:
        """Drop a task with its result. Its failure is not logged: the request reports the first."""
        self._tasks.discard(task)
        if not task.cancelled():
            task.exception()

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _disconnection(self) -> None:
        await self._request.receive()  # with the body read, no other message can come

    async def _send_spooled(self, opening: bytes, items: SpooledList, closing: bytes) -> None:
        self.status = 200
        size = len(opening) + items.size + len(closing)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % size)]
        await self._start(headers)
        await self._write(opening)
        for block in items.blocks():
            await self._write(block)
        await self._write(closing, more=False)

    async def _stream(self, events: bytes, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            content_type = _LINES if is_ollamas(self._path) else _EVENTS
            await self._start([(b"content-type", content_type), *_STREAM_HEADERS])
        await self._write(events, more)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        self._started = True
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


@dataclass
class Endpoint(Generic[B]):
    """An ASGI application that checks a body and has `answer` respond to it."""

    service: Service
    shape: type[B]
    answer: Callable[[Exchange, B], Awaitable[None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(self.service, Request(scope, receive), send)
        try:
            with exchange.held:
                await exchange.read()
                body = self.shape.read(exchange.given)
                await exchange.unless_client_leaves(self.answer(exchange, body))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # how uvicorn ends what is left when draining times out
            with suppress(asyncio.CancelledError):  # once more, if the client reads nothing
                await exchange.fail(ApiError(503, "the server is shutting down"))
        except Exception as error:
            await exchange.fail(exchange.explain(error))
        self.service.metrics.count_request(scope["path"], exchange.status)
        log.info("POST %s %d", scope["path"], exchange.status)
