"""POST /v1/responses, without state: the client sends the whole conversation each time."""

import time

import pyengine
from pyengine.server.choices import new_id
from pyengine.server.errors import ApiError, Json
from pyengine.server.exchange import Exchange
from pyengine.server.response_input import ResponseBody
from pyengine.server.tools import Call

_REPEATED = (
    "instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning",
    "safety_identifier", "text", "tool_choice", "tools", "top_logprobs", "truncation", "user",
)  # fmt: skip


async def answer(exchange: Exchange, body: ResponseBody) -> None:
    options = body.options(exchange.service.chat_defaults)
    await exchange.take_model(body)
    stream = await exchange.start(exchange.chat_stream, body.messages(), options)
    exchange.held.enter_context(stream)
    output = _Output(exchange, body.stream)
    response = _new_response(exchange.served.name, exchange.given, options)

    async def announce_failure(error: ApiError) -> None:
        """Codex passes over the event "error", and reports only this one."""
        details = {"code": "server_error", "message": error.message}
        await output.announce("failed", response=response | {"status": "failed", "error": details})

    exchange.last_event = announce_failure
    await output.announce("created", response=response)
    await output.announce("in_progress", response=response)

    logprobs: list[pyengine.Logprob] = []  # those of tokens whose text is still to come
    async for delta in exchange.deltas(stream):
        logprobs += delta.logprobs
        if delta.reasoning:
            await output.write("reasoning_text", delta.reasoning, [])
        if delta.text:
            await output.write("output_text", delta.text, logprobs)
            logprobs = []
    reply = await exchange.finish(stream)
    status = "incomplete" if reply.finish_reason == "length" else "completed"
    if logprobs or not (output.items or reply.tool_calls):
        await output.write("output_text", "", logprobs)
    await output.end_text(status)
    for call in reply.tool_calls:
        await output.call(body.toolbox.call(call))

    response |= {"status": status, "output": output.items, "usage": _usage(reply)}
    if status == "incomplete":
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    await output.announce(status, response=response)
    await (exchange.end_events() if body.stream else exchange.send_json(response))


def _new_response(model: str, given: Json, options: Json) -> Json:
    repeated = {name: given[name] for name in _REPEATED if given.get(name) is not None}
    match repeated:
        case {"text": {"format": {"type": "json_schema"} as form} as text}:
            # Clients expect a name there, though they need not send one.
            repeated["text"] = text | {"format": form | {"name": form.get("name") or "response"}}
    return {
        "id": new_id("resp_"),
        "object": "response",
        "created_at": int(time.time()),
        "model": model,
        "status": "in_progress",
        "output": [],
        "error": None,
        "incomplete_details": None,
        "parallel_tool_calls": options.get("parallel_tool_calls", True),
        "tool_choice": "auto",
        "tools": [],
        "text": {"format": {"type": "text"}},
        "background": False,
        "store": False,
        "temperature": options.get("temperature"),
        "top_p": options.get("top_p"),
        **repeated,
    }


def _usage(reply: pyengine.Reply) -> Json:
    usage = reply.usage
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }


class _Output:
    """Builds the output items, and tells a streaming client of each step."""

    def __init__(self, exchange: Exchange, streaming: bool) -> None:
        self.items: list[Json] = []
        self._exchange = exchange
        self._streaming = streaming
        self._part: Json | None = None  # the text under way, in the last item

    async def announce(self, event: str, **fields: object) -> None:
        if self._streaming:
            await self._exchange.send_named_event(f"response.{event}", fields)

    async def write(self, kind: str, text: str, logprobs: list[pyengine.Logprob]) -> None:
        part = self._part
        if part is None or part["type"] != kind:
            await self.end_text("completed")
            part = self._part = await self._begin_text(kind)
        part["text"] += text
        if logprobs:
            part["logprobs"] += logprobs
        await self._announce_text(f"{kind}.delta", delta=text, logprobs=logprobs)

    async def end_text(self, status: str) -> None:
        part = self._part
        self._part = None
        if part is not None:
            logprobs = part.get("logprobs", [])
            await self._announce_text(f"{part['type']}.done", text=part["text"], logprobs=logprobs)
            await self._announce_text("content_part.done", part=part)
            await self._end_item(status=status, content=[part])

    async def call(self, call: Call) -> None:
        kind = "custom_tool_call" if call.custom else "function_call"
        member = "input" if call.custom else "arguments"
        fields = {"call_id": call.id, "name": call.name, member: ""}
        if call.namespace:
            fields["namespace"] = call.namespace
        await self._begin_item("ctc_" if call.custom else "fc_", kind, **fields)
        await self._announce_item(f"{kind}_{member}.delta", delta=call.text)
        await self._announce_item(f"{kind}_{member}.done", name=call.name, **{member: call.text})
        await self._end_item(status="completed", **{member: call.text})

    async def _begin_text(self, kind: str) -> Json:
        part: Json = {"type": kind, "text": ""}
        if kind == "reasoning_text":
            await self._begin_item("rs_", "reasoning", summary=[], content=[])
        else:
            part |= {"annotations": [], "logprobs": []}
            await self._begin_item("msg_", "message", role="assistant", content=[])
        await self._announce_text("content_part.added", part=part)
        return part

    async def _begin_item(self, prefix: str, kind: str, **fields: object) -> None:
        self.items.append({"id": new_id(prefix), "type": kind, "status": "in_progress", **fields})
        await self._announce_item("output_item.added", item=self.items[-1])

    async def _end_item(self, **fields: object) -> None:
        self.items[-1] |= fields
        await self._announce_item("output_item.done", item=self.items[-1])

    async def _announce_text(self, event: str, **fields: object) -> None:
        await self._announce_item(event, content_index=0, **fields)

    async def _announce_item(self, event: str, **fields: object) -> None:
        index = len(self.items) - 1
        await self.announce(event, item_id=self.items[index]["id"], output_index=index, **fields)
