"""POST /v1/responses, without state: the client sends the whole conversation each time."""

import time

import pyengine
from pyengine.server.choices import logprob_entries, new_id
from pyengine.server.errors import Json
from pyengine.server.exchange import Exchange
from pyengine.server.response_input import ResponseBody

_REPEATED = {
    "background", "instructions", "max_output_tokens", "metadata", "prompt_cache_key", "reasoning",
    "safety_identifier", "store", "text", "tool_choice", "tools", "top_logprobs", "truncation",
    "user",
}  # fmt: skip


async def answer(exchange: Exchange, body: ResponseBody) -> None:
    service = exchange.service
    options = body.chat_options(service.chat_defaults)
    [stream] = await exchange.start(service.model.chat_stream, [body.messages()], options)
    output = _Output(exchange, body.stream)
    response = _new_response(service.name, body, options)
    await output.announce("created", response=response)
    await output.announce("in_progress", response=response)

    logprobs: list[Json] = []  # those of tokens whose text is still to come
    async for delta in exchange.deltas(stream):
        logprobs += logprob_entries(delta.logprobs)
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
        await output.call(call)

    response |= {"status": status, "output": output.items, "usage": _usage(reply)}
    if status == "incomplete":
        response["incomplete_details"] = {"reason": "max_output_tokens"}
    await output.announce(status, response=response)
    await (exchange.end_events() if body.stream else exchange.send_json(response))


def _new_response(model: str, body: ResponseBody, options: Json) -> Json:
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
        "temperature": options.get("temperature"),
        "top_p": options.get("top_p"),
        **body.model_dump(include=_REPEATED, exclude_none=True, by_alias=True),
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

    async def write(self, kind: str, text: str, logprobs: list[Json]) -> None:
        part = self._part
        if part is None or part["type"] != kind:
            await self.end_text("completed")
            part = self._part = await self._begin_text(kind)
        part["text"] += text
        if logprobs:
            part["logprobs"] += logprobs
        await self._announce_text(f"{kind}.delta", delta=text, logprobs=logprobs)

    async def end_text(self, status: str) -> None:
        part, self._part = self._part, None
        if part is not None:
            logprobs = part.get("logprobs", [])
            await self._announce_text(f"{part['type']}.done", text=part["text"], logprobs=logprobs)
            await self._announce_text("content_part.done", part=part)
            await self._end_item(status=status, content=[part])

    async def call(self, call: pyengine.ToolCall) -> None:
        arguments = call.as_dict()["function"]["arguments"]
        await self._begin_item(
            "fc_", "function_call", call_id=call.id, name=call.name, arguments=""
        )
        await self._announce_item("function_call_arguments.delta", delta=arguments)
        await self._announce_item(
            "function_call_arguments.done", name=call.name, arguments=arguments
        )
        await self._end_item(status="completed", arguments=arguments)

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
