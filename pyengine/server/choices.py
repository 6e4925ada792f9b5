"""What chat and text completions share: an envelope of choices, whole or as events."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Sequence

from pydantic import Field

import pyengine
from pyengine.server.bodies import GenerationBody, StreamOptions
from pyengine.server.errors import Json
from pyengine.server.exchange import Exchange


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def envelope(exchange: Exchange, prefix: str, kind: str) -> Json:
    name = exchange.service.name
    return {"id": new_id(prefix), "object": kind, "created": int(time.time()), "model": name}


def _usage(streams: Sequence[pyengine.Stream], copies: int) -> Json:
    """A prompt counts once, however many copies of its reply were asked for."""
    usages = [stream.usage for stream in streams]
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


def logprob_entries(logprobs: Sequence[pyengine.Logprob]) -> list[Json]:
    def entry(logprob: pyengine.Logprob) -> Json:
        return {"token": logprob.text, "logprob": logprob.logprob, "bytes": list(logprob.utf8)}

    return [entry(each) | {"top_logprobs": list(map(entry, each.top))} for each in logprobs]


class ChunkOptions(StreamOptions):
    continuous_usage_stats: bool = False  # vLLM's name for usage in every chunk


class ChoicesBody(GenerationBody):
    n: int = Field(1, ge=1)
    stream_options: ChunkOptions = ChunkOptions()


async def send_whole(
    exchange: Exchange,
    body: ChoicesBody,
    head: Json,
    streams: Sequence[pyengine.Stream],
    choice: Callable[[int, pyengine.Reply], Json],
) -> None:
    replies = [await exchange.finish(stream) for stream in streams]
    choices = [
        {"index": index, **choice(index, reply), "finish_reason": reply.finish_reason}
        for index, reply in enumerate(replies)
    ]
    await exchange.send_json(head | {"choices": choices, "usage": _usage(streams, body.n)})


async def send_streamed(
    exchange: Exchange,
    body: ChoicesBody,
    head: Json,
    streams: Sequence[pyengine.Stream],
    pieces: Callable[[int, pyengine.Stream], AsyncIterator[Json]],
) -> None:
    async def relay(index: int, stream: pyengine.Stream) -> None:
        async for piece in pieces(index, stream):
            choice = {"index": index, "logprobs": None, "finish_reason": None} | piece
            chunk = head | {"choices": [choice]}
            if body.stream_options.continuous_usage_stats:
                chunk["usage"] = _usage([stream], 1)
            elif body.stream_options.include_usage:
                chunk["usage"] = None
            await exchange.send_event(chunk)
        await exchange.finish(stream)

    relays = [exchange.spawn(relay(index, stream)) for index, stream in enumerate(streams)]
    await asyncio.gather(*relays)
    if body.stream_options.include_usage:
        await exchange.send_event(head | {"choices": [], "usage": _usage(streams, body.n)})
    await exchange.end_events("[DONE]")
