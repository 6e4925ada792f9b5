"""POST /v1/chat/completions"""

from collections.abc import AsyncIterator, Sequence
from functools import partial
from itertools import count, product
from typing import Literal

from pydantic import Field

import pyengine
from pyengine.server import choices
from pyengine.server.bodies import Many, NamedSchema, Shape, schema_of
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange

# Other fields of a message go to the template, but none reads these, and they hold what was said.
_UNREAD_FIELDS = ("audio", "function_call", "refusal")


class ResponseFormat(Shape):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None


class ChatBody(choices.ChoicesBody):
    messages: Many[Json] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=0)
    response_format: ResponseFormat = ResponseFormat()
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: Literal["none"] | None = None
    modalities: Many[Literal["text"]] | None = None

    def chat_options(self, defaults: Json) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        form = self.response_format
        options = self.options(
            defaults,
            max_tokens=("max_completion_tokens", self.max_completion_tokens),
            schema=("response_format", schema_of(form.type, form.json_schema)),
            logprobs=("top_logprobs", self.top_logprobs) if self.logprobs else ("logprobs", None),
        )
        return self.with_effort(options, self.reasoning_effort)


async def answer(exchange: Exchange, body: ChatBody) -> None:
    for (index, message), name in product(enumerate(body.messages), _UNREAD_FIELDS):
        if message.get(name):
            raise ApiError(400, f"messages.{index}.{name}: this field is not supported", "messages")
    options = body.chat_options(exchange.service.chat_defaults)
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
    message = reply.message | {"content": content, "refusal": None}
    return {"message": message, "logprobs": _logprobs(reply.logprobs)}


async def _pieces(exchange: Exchange, index: int, stream: pyengine.Stream) -> AsyncIterator[Json]:
    yield {"delta": {"role": "assistant", "content": ""}}
    positions = count()
    async for delta in exchange.deltas(stream):
        calls = [{"index": next(positions), **call.as_dict()} for call in delta.tool_calls]
        parts = {"reasoning_content": delta.reasoning, "content": delta.text, "tool_calls": calls}
        news = {name: part for name, part in parts.items() if part}
        if news or delta.logprobs:
            yield {"delta": news, "logprobs": _logprobs(delta.logprobs or None)}
    yield {"delta": {}, "finish_reason": (await stream).finish_reason}


def _logprobs(logprobs: Sequence[pyengine.Logprob] | None) -> Json | None:
    if logprobs is None:
        return None
    return {"content": choices.logprob_entries(logprobs), "refusal": None}
