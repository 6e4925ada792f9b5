"""What chat and text completions share: an envelope of choices, whole or as events."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack

from pydantic import Field

import pyengine
from pyengine.server.bodies import MAX_ITEMS, GenerationBody
from pyengine.server.encoding import SpooledList
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange

# A request runs this many choices at a time, which leaves turns and memory for other requests.
CHOICES_AT_ONCE = 8
# A running choice holds its logprobs, so fewer run if they could come to more than this many.
_LOGPROBS_AT_ONCE = 100_000


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1)
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's name for usage in every chunk


class Form(ABC):
    """How an endpoint starts a choice, and how it writes one."""

    id_prefix: str
    whole_object: str
    chunk_object: str
    begin: Callable[..., pyengine.Stream]

    @abstractmethod
    async def whole(self, index: int, reply: pyengine.Reply) -> Json: ...

    @abstractmethod
    def pieces(self, index: int, stream: pyengine.Stream) -> AsyncIterator[Json]: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


async def answer(
    exchange: Exchange, body: ChoicesBody, form: Form, prompts: Sequence[object], options: Json
) -> None:
    """Give `body.n` choices for each prompt."""
    count = len(prompts) * body.n
    if count > MAX_ITEMS:
        raise ApiError(400, f"the request asks for {count} replies; the limit is {MAX_ITEMS}", "n")
    at_once = min(count, _choices_at_once(exchange, options))
    exchange.held.enter_context(exchange.service.places(at_once - 1))  # the request has one
    choices = _Choices(exchange, body, form)
    for first in range(0, count, at_once):
        await choices.run(range(count)[first : first + at_once], prompts, options)
    await choices.end()


def _choices_at_once(exchange: Exchange, options: Json) -> int:
    settings = exchange.service.settings
    most = min(CHOICES_AT_ONCE, settings.max_queue)
    if options.get("logprobs") is None:
        return most
    tokens = options.get("max_tokens")
    if tokens is None:
        tokens = settings.max_reply_tokens or exchange.model.info.context_length
    logprobs: int = max(1, tokens) * (1 + options["logprobs"])
    return max(1, min(most, _LOGPROBS_AT_ONCE // logprobs))


class _Choices:
    """Of a choice that has ended it keeps only the usage and, unless it was streamed, the JSON."""

    def __init__(self, exchange: Exchange, body: ChoicesBody, form: Form) -> None:
        self._exchange = exchange
        self._body = body
        self._form = form
        self._usages: list[pyengine.Usage] = []
        self._finished = exchange.held.enter_context(SpooledList())
        self._head = {
            "id": new_id(form.id_prefix),
            "object": form.chunk_object if body.stream else form.whole_object,
            "created": int(time.time()),
            "model": exchange.served.name,
        }

    async def run(self, indices: range, prompts: Sequence[object], options: Json) -> None:
        exchange = self._exchange
        with ExitStack() as running:
            streams = {}
            for index in indices:
                prompt, copy = divmod(index, self._body.n)
                stream = await exchange.start(
                    self._form.begin, prompts[prompt], _seeded(options, copy)
                )
                streams[index] = running.enter_context(stream)
            if self._body.stream:
                relays = [exchange.spawn(self._relay(*each)) for each in streams.items()]
                await asyncio.gather(*relays)
            for index, stream in streams.items():
                reply = await exchange.finish(stream)
                self._usages.append(reply.usage)
                if not self._body.stream:
                    choice = await self._form.whole(index, reply)
                    await self._finished.extend([{"index": index} | choice])

    async def end(self) -> None:
        exchange = self._exchange
        head = self._head | {"usage": _usage(self._usages, self._body.n)}
        if not self._body.stream:
            await exchange.send_list(head, "choices", self._finished)
            return
        if self._body.include_usage:
            await exchange.send_event(head | {"choices": []})
        await exchange.end_events("[DONE]")

    async def _relay(self, index: int, stream: pyengine.Stream) -> None:
        async for piece in self._form.pieces(index, stream):
            choice = {"index": index, "logprobs": None, "finish_reason": None} | piece
            chunk = self._head | {"choices": [choice]}
            if self._body.continuous_usage_stats:
                chunk["usage"] = _usage([stream.usage], 1)
            elif self._body.include_usage:
                chunk["usage"] = None
            await self._exchange.send_event(chunk)


def _seeded(options: Json, copy: int) -> Json:
    seed = options.get("seed")
    return options if seed is None else options | {"seed": seed + copy}


def _usage(usages: Sequence[pyengine.Usage], copies: int) -> Json:
    """A prompt counts once, however many copies of its reply were asked for."""
    prompt = sum(usage.prompt_tokens for usage in usages[::copies])
    cached = sum(usage.cached_tokens for usage in usages[::copies])
    completion = sum(usage.completion_tokens for usage in usages)
    reasoning = sum(usage.reasoning_tokens for usage in usages)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
        "completion_tokens_details": {"reasoning_tokens": reasoning},
    }
