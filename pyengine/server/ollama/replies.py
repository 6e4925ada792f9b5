"""POST /api/chat and /api/generate"""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cached_property

from pydantic import Field, TypeAdapter

import pyengine
from pyengine.server.bodies import Many, Shape
from pyengine.server.conversations import ConversationBody
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange
from pyengine.server.ollama.bodies import OllamaBody, Visit, nanoseconds
from pyengine.server.pictures import from_base64
from pyengine.server.settings import without_chat_options
from pyengine.server.tools import Toolbox

_TEXT_MESSAGES = TypeAdapter(Many[dict[str, str]])


class Message(Shape):
    role: str
    content: str = ""
    thinking: str | None = None
    images: Many[str] = Field(default_factory=list)
    tool_calls: Many[Json] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None

    def for_chat(self) -> Json:
        parts = [*map(from_base64, self.images), {"type": "text", "text": self.content}]
        return {
            "role": self.role.lower(),
            "content": parts if self.images else self.content,
            "reasoning_content": self.thinking or None,
            "tool_calls": [{"type": "function"} | call for call in self.tool_calls or ()],
            "name": self.tool_name or None,
            "tool_call_id": self.tool_call_id or None,
        }


class _ReplyBody(OllamaBody, ConversationBody):
    stream: bool = True
    truncate: bool = True

    def options(self, defaults: Json) -> Json:
        options = super().options({"overflow": "trim"} | defaults)
        return options if self.truncate else options | {"overflow": "error"}


class ChatBody(_ReplyBody):
    messages: Many[Message] = Field(default_factory=list)

    @cached_property
    def toolbox(self) -> Toolbox:
        return Toolbox(self.tools and list(map(_with_types_listed, self.tools)), self.tool_choice)


class GenerateBody(_ReplyBody):
    prompt: str = ""
    system: str = ""
    images: Many[str] = Field(default_factory=list)
    raw: bool = False
    context: Many[int] = Field(default_factory=list)


async def chat(exchange: Exchange, body: ChatBody) -> None:
    answer = _Answer(exchange, body, _as_message)
    if not body.messages:
        await answer.without_input()
        return
    options = body.options(exchange.service.chat_defaults)
    last = body.messages[-1]
    if last.role == "assistant" and last.content and not last.tool_calls:
        options = {"continue_final_message": True} | options  # as Ollama's templates do
    messages = [message.for_chat() for message in body.messages]
    await answer.take_model()
    reply = await answer.relay(exchange.chat_stream, messages, options)
    await answer.end(reply)


async def generate(exchange: Exchange, body: GenerateBody) -> None:
    answer = _Answer(exchange, body, _as_response)
    if not body.prompt and not body.images:
        await answer.without_input()
        return
    options = body.options(exchange.service.chat_defaults)
    if body.raw:
        if body.system or body.context or body.images:
            raise ApiError(400, "a raw prompt cannot go with system, context or images", "raw")
        await answer.take_model()
        options = without_chat_options(options)
        reply = await answer.relay(exchange.model.generate_stream, body.prompt, options)
        await answer.end(reply)
        return
    system = [{"role": "system", "content": body.system}] if body.system else []
    earlier = _from_context(body.context)
    question = Message(role="user", content=body.prompt, images=body.images).for_chat()
    await answer.take_model()
    reply = await answer.relay(exchange.chat_stream, [*system, *earlier, question], options)
    turn = [{"role": "user", "content": body.prompt}, {"role": "assistant", "content": reply.text}]
    await answer.end(reply, context=_as_context(earlier[reply.dropped_messages :] + turn))


class _Answer(Visit):
    """Lines of JSON, or else only the last line, with all the text in it."""

    def __init__(
        self, exchange: Exchange, body: _ReplyBody, form: Callable[[pyengine.Delta], Json]
    ) -> None:
        super().__init__(exchange, body)
        self._streaming = body.stream
        self._form = form

    async def without_input(self) -> None:
        reason = await self.load_or_unload()
        await self._send_last(pyengine.Delta(), {"done_reason": reason})

    async def relay(
        self, begin: Callable[..., pyengine.Stream], prompt: object, options: Json
    ) -> pyengine.Reply:
        exchange = self._exchange
        stream = exchange.held.enter_context(await exchange.start(begin, prompt, options))
        if not self._streaming:
            return await exchange.finish(stream)
        async for delta in exchange.deltas(stream):
            if delta.text or delta.reasoning or delta.logprobs:
                await exchange.send_line(self._line(delta._replace(tool_calls=())))
        # A client may run a call as soon as it comes, so calls wait for the reply's check.
        reply = await exchange.finish(stream)
        if reply.tool_calls:
            await exchange.send_line(self._line(pyengine.Delta(tool_calls=tuple(reply.tool_calls))))
        return reply

    async def end(self, reply: pyengine.Reply, **more: object) -> None:
        whole = pyengine.Delta(
            reply.text, reply.reasoning or "", tuple(reply.tool_calls), tuple(reply.logprobs or ())
        )
        summary = {
            "done_reason": "length" if reply.finish_reason == "length" else "stop",
            **self.durations(),
            "prompt_eval_count": reply.usage.prompt_tokens,
            "prompt_eval_duration": nanoseconds(reply.timings.prefill_seconds),
            "eval_count": reply.usage.completion_tokens,
            "eval_duration": nanoseconds(reply.timings.decode_seconds),
        }
        await self._send_last(pyengine.Delta() if self._streaming else whole, summary | more)

    async def _send_last(self, delta: pyengine.Delta, summary: Json) -> None:
        line = self._line(delta) | {"done": True} | summary
        if not self._streaming:
            await self._exchange.send_json(line)
            return
        await self._exchange.send_line(line)
        await self._exchange.end_events()

    def _line(self, delta: pyengine.Delta) -> Json:
        return {
            "model": self.name,
            "created_at": datetime.now(UTC).isoformat(),
            **self._form(delta),
            **_unless_empty(logprobs=list(delta.logprobs)),
            "done": False,
        }


def _as_message(delta: pyengine.Delta) -> Json:
    calls = [
        {
            "id": call.id,
            "function": {
                "index": index,
                "name": call.name,
                "arguments": json.loads(call.as_dict()["function"]["arguments"]),
            },
        }
        for index, call in enumerate(delta.tool_calls)
    ]
    extras = _unless_empty(thinking=delta.reasoning, tool_calls=calls)
    return {"message": {"role": "assistant", "content": delta.text} | extras}


def _as_response(delta: pyengine.Delta) -> Json:
    return {"response": delta.text} | _unless_empty(thinking=delta.reasoning)


def _unless_empty(**members: Sequence[object]) -> Json:
    return {name: value for name, value in members.items() if value}


def _with_types_listed(tool: Json) -> Json:
    """Ollama's Python client writes the types of a union in one string: "integer, string"."""
    match tool:
        case {"function": {"parameters": {"properties": dict(properties)}}}:
            for schema in properties.values():
                match schema:
                    case {"type": str(types)} if "," in types:
                        schema["type"] = sorted(types.replace(",", " ").split())
    return tool


def _as_context(messages: list[Json]) -> list[int]:
    """Clients only send it back. Unlike tokens, messages can be trimmed, and stay text."""
    return list(json.dumps(messages, ensure_ascii=False, separators=(",", ":")).encode())


def _from_context(context: list[int]) -> list[Json]:
    try:
        return _TEXT_MESSAGES.validate_json(bytes(context)) if context else []
    except ValueError:
        message = "context must be one that this server gave; leave it out to start afresh"
        raise ApiError(400, message, "context") from None
