"""The life of one POST: its bounded body, its replies, its answer, and its client's leaving."""

import asyncio
import json
import logging
from codecs import BOM_UTF8
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import count, product
from typing import Generic, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

import pyengine
from pyengine.server.bodies import Body
from pyengine.server.errors import ApiError, Json, as_api_error
from pyengine.server.service import Service

log = logging.getLogger(__name__)

B = TypeVar("B", bound=Body)
T = TypeVar("T")

CLIENT_LEFT = 499
# Sending an event takes a core from the model's threads, which all wait for the one that lost it.
EVENT_SECONDS = 0.04
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the events back
]


class Exchange:
    """What an endpoint works with. All that it starts is stopped when the request ends."""

    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self.service = service
        self.held = ExitStack()
        self.status = CLIENT_LEFT
        self._request = request
        self._send = send
        self._streaming = False
        self._numbers = count()

    async def read(self) -> bytearray:
        limit = self.service.settings.max_body_bytes
        too_large = ApiError(413, f"the body is larger than the limit of {limit:,} bytes")
        if int(self._request.headers.get("content-length", 0)) > limit:
            raise too_large
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            if len(body) > limit:
                raise too_large
        return body

    def spawn(self, work: Awaitable[T]) -> asyncio.Future[T]:
        task = asyncio.ensure_future(work)
        self.held.callback(task.cancel)
        return task

    async def unless_client_leaves(self, work: Awaitable[None]) -> None:
        working, leaving = self.spawn(work), self.spawn(self._disconnection())
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()

    async def start(
        self,
        begin: Callable[..., pyengine.Stream],
        prompts: Sequence[object],
        options: Json,
        copies: int = 1,
    ) -> list[pyengine.Stream]:
        """Start `copies` replies to each prompt, tokenizing off the event loop."""
        self.held.enter_context(self.service.places(len(prompts) * copies))
        streams, seed = [], options.get("seed")
        for prompt, copy in product(prompts, range(copies)):
            seeded = options | {"seed": seed + copy} if copy and seed is not None else options
            stream = await asyncio.to_thread(begin, prompt, **seeded)
            streams.append(self.held.enter_context(stream))
        return streams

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
        self.status = 200
        await self._respond(JSONResponse(content))

    async def send_event(self, content: Json, label: str = "") -> None:
        await self._stream(f"{label}data: {json.dumps(content, separators=(',', ':'))}\n\n")

    async def send_named_event(self, name: str, fields: Json) -> None:
        content = fields | {"type": name, "sequence_number": next(self._numbers)}
        await self.send_event(content, f"event: {name}\n")

    async def end_events(self, marker: str | None = None) -> None:
        self.status = 200
        await self._stream(f"data: {marker}\n\n" if marker else "", more=False)

    async def fail(self, error: ApiError) -> None:
        if self._streaming:
            # The event's schema has the details at its top, but clients raise only on "error".
            await self.send_named_event("error", error.details() | {"error": error.details()})
            await self.end_events()
        else:
            await self._respond(error.response())
        self.status = error.status

    async def _disconnection(self) -> None:
        await self._request.receive()  # with the body read, no other message can come

    async def _respond(self, response: Response) -> None:
        await response(self._request.scope, self._request.receive, self._send)

    async def _stream(self, text: str, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            await self._send(
                {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
            )
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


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
                body = self.shape.model_validate_json(
                    (await exchange.read()).removeprefix(BOM_UTF8)
                )
                if body.model is not None:
                    self.service.card(body.model)
                await exchange.unless_client_leaves(self.answer(exchange, body))
        except ClientDisconnect:
            pass
        except asyncio.CancelledError:  # how uvicorn ends what is left when draining times out
            await exchange.fail(ApiError(503, "the server is shutting down"))
        except Exception as error:
            await exchange.fail(as_api_error(error))
        self.service.metrics.count_request(scope["path"], exchange.status)
        log.info("POST %s %d", scope["path"], exchange.status)
