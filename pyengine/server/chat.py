"""POST /v1/chat/completions"""

from collections.abc import AsyncIterator, Sequence
from functools import cached_property

from pydantic import Field

import pyengine
from pyengine.server import choices
from pyengine.server.bodies import Many
from pyengine.server.conversations import ConversationBody
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange
from pyengine.server.tools import Call, Toolbox


class ChatBody(ConversationBody, choices.ChoicesBody):
    messages: Many[Json] = Field(min_length=1)
    # The older form of tools, which allows one call and has no ids.
    functions: Many[Json] | None = None
    function_call: str | Json | None = None

    @property
    def uses_functions(self) -> bool:
        return bool(self.functions) and not self.tools

    @cached_property
    def toolbox(self) -> Toolbox:
        if not self.uses_functions:
            return Toolbox(self.tools, self.tool_choice or self.function_call)
        toolbox = Toolbox(self.functions, self.function_call)
        toolbox.options["parallel_tool_calls"] = False
        return toolbox


async def answer(exchange: Exchange, body: ChatBody) -> None:
    options = body.options(exchange.service.chat_defaults)
    if any(message.get("audio") for message in body.messages):
        raise ApiError(400, "messages: this server cannot read a message's audio", "messages")
    await exchange.take_model(body)
    await choices.answer(exchange, body, _ChatForm(exchange, body), [body.messages], options)


class _ChatForm(choices.Form):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: ChatBody) -> None:
        self.begin = exchange.chat_stream
        self._exchange = exchange
        self._body = body

    async def whole(self, index: int, reply: pyengine.Reply) -> Json:
        content = None if reply.tool_calls and not reply.text else reply.text
        message = {"role": "assistant", "content": content, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        return {
            "message": message | self._calls(reply),
            "logprobs": _logprobs(reply.logprobs),
            **self._ending(reply),
        }

    async def pieces(self, index: int, stream: pyengine.Stream) -> AsyncIterator[Json]:
        yield {"delta": {"role": "assistant", "content": ""}}
        async for delta in self._exchange.deltas(stream):
            parts = {"reasoning_content": delta.reasoning, "content": delta.text}
            news = {name: part for name, part in parts.items() if part}
            if news or delta.logprobs:
                yield {"delta": news, "logprobs": _logprobs(delta.logprobs or None)}
        # A client may run a call as soon as it comes, so calls wait for the reply's check.
        reply = await stream
        calls = self._calls(reply)
        for position, call in enumerate(calls.pop("tool_calls", ())):
            yield {"delta": {"tool_calls": [{"index": position, **call}]}}
        if calls:
            yield {"delta": calls}
        yield {"delta": {}} | self._ending(reply)

    def _calls(self, reply: pyengine.Reply) -> Json:
        calls = [_call(self._body.toolbox.call(call)) for call in reply.tool_calls]
        if not calls:
            return {}
        if self._body.uses_functions:
            return {"function_call": calls[0]["function"]}
        return {"tool_calls": calls}

    def _ending(self, reply: pyengine.Reply) -> Json:
        ending: Json = {"finish_reason": reply.finish_reason}
        if reply.finish_reason == "tool_calls" and self._body.uses_functions:
            ending["finish_reason"] = "function_call"
        if reply.dropped_messages:
            ending["dropped_messages"] = reply.dropped_messages
        return ending


def _call(call: Call) -> Json:
    if call.custom:
        return {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": call.text}}
    return call.for_history()


def _logprobs(logprobs: Sequence[pyengine.Logprob] | None) -> Json | None:
    return None if logprobs is None else {"content": logprobs, "refusal": None}
