"""POST /v1/chat/completions"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import count
from typing import Literal

from pydantic import Field

import pyengine
from pyengine.server import choices
from pyengine.server.bodies import NamedSchema, Shape, schema_of, template_args_of
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class ChatBody(choices.ChoicesBody):
    messages: list[Json] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Literal["none"] | None = None
    modalities: list[Literal["text"]] | None = None


async def answer(exchange: Exchange, body: ChatBody) -> None:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    options = exchange.service.chat_defaults | body.options(
        max_tokens=body.max_completion_tokens,
        schema=schema_of(body.response_format.type, body.response_format.json_schema),
        logprobs=body.top_logprobs if body.logprobs else None,
        template_args=template_args_of(body.reasoning_effort),
    )
    begin = exchange.service.model.chat_stream
    streams = await exchange.start(begin, [body.messages], options, body.n)
    if body.stream:
        head = choices.envelope(exchange, "chatcmpl-", "chat.completion.chunk")
        await choices.send_streamed(exchange, body, head, streams, partial(_pieces, exchange))
    else:
        head = choices.envelope(exchange, "chatcmpl-", "chat.completion")
        await choices.send_whole(exchange, body, head, streams, _choice)


def _choice(index: int, reply: pyengine.Reply) -> Json:
    content = None if reply.tool_calls and not reply.text else reply.text
    return {"message": reply.message | {"content": content}, "logprobs": _logprobs(reply.logprobs)}


async def _pieces(exchange: Exchange, index: int, stream: pyengine.Stream) -> AsyncIterator[Json]:
    yield {"delta": {"role": "assistant", "content": ""}}
    positions = count()
    async for delta in exchange.deltas(stream):
        calls = [{"index": next(positions), **call.as_dict()} for call in delta.tool_calls]
        parts = {"reasoning_content": delta.reasoning, "content": delta.text, "tool_calls": calls}
        news = {name: part for name, part in parts.items() if part}
        if news or delta.logprobs:
            yield {"delta": news, "logprobs": _logprobs(delta.logprobs)}
    yield {"delta": {}, "finish_reason": (await stream).finish_reason}


def _logprobs(logprobs: Sequence[pyengine.Logprob] | None) -> Json | None:
    return {"content": choices.logprob_entries(logprobs)} if logprobs else None
