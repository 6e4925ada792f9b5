"""Writing tools, calls and results in the form that a template and its model know."""

import json
import re
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from pyengine.text.messages import Message
from pyengine.text.rewriting import History
from pyengine.text.tools.definitions import Tool
from pyengine.text.tools.syntaxes import CALL_ID, Syntax


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def with_schema_as_text(tool: Tool) -> Tool:
    """For the prompt alone: the grammar still follows the schema itself."""
    description = f"{tool.description}\nIts parameters: {_json(tool.parameters)}".lstrip()
    return Tool(tool.name, description, {"type": "object", "properties": {}, "required": []})


def with_calls_as_text(message: Message, syntax: Syntax, stand_ins: Mapping[str, str]) -> Message:
    """`stand_ins` maps words to the markers that replace them, so arguments cannot forge one."""
    if "tool_calls" not in message:
        return message

    def frame(text: str) -> str:
        for word, marker in stand_ins.items():
            text = text.replace(marker, word)
        return text

    def write(name: str, arguments: Any) -> str:
        if syntax.notation == "python":
            text = ", ".join(f"{key}={_python(value)}" for key, value in arguments.items())
        else:
            text = _json(arguments)
        slots = {"%name": name, "%arguments": text}
        return "".join(slots.get(piece, frame(piece)) for piece in syntax.pieces)

    message = dict(message)
    functions = [call["function"] for call in message.pop("tool_calls")]
    calls = (syntax.separator or "").join(write(f["name"], f["arguments"]) for f in functions)
    parts = message["content"], frame(syntax.begin) + calls + frame(syntax.end)
    return {**message, "content": "\n".join(filter(None, parts))}


def _python(value: Any) -> str:
    return repr(value) if isinstance(value, bool | None) else _json(value)


def with_results_matched(messages: History) -> History:
    """OpenAI's protocol ties a result to its call by an id; templates, by its place or name."""
    matched: list[Message] = []
    for are_results, run in groupby(messages, lambda message: message["role"] == "tool"):
        calls = matched[-1].get("tool_calls", []) if are_results and matched else []
        matched += _answering(calls, list(run))
    return matched


def _answering(calls: Sequence[Message], results: list[Message]) -> History:
    """The results named, and in the order of the calls, unless their ids leave that in doubt."""
    places = {str(call.get("id")): place for place, call in enumerate(calls)}
    found = [places.get(str(result.get("tool_call_id")), -1) for result in results]
    if -1 in found or len(places) < len(calls):
        return results
    ordered = sorted(zip(found, results, strict=True), key=lambda pair: pair[0])
    return [{"name": calls[place]["function"]["name"], **result} for place, result in ordered]


def with_short_ids(messages: History) -> History:
    """Ids that come from elsewhere, such as "call_1", are numbered in the form Mistral demands."""
    numbers: dict[str, str] = {}

    def short(given: object) -> str:
        if re.fullmatch(CALL_ID, str(given)):
            return str(given)
        return numbers.setdefault(str(given), f"call{len(numbers):05}")

    def shortened(message: Message) -> Message:
        if message["role"] == "tool":
            return {**message, "tool_call_id": short(message.get("tool_call_id"))}
        calls = [call | {"id": short(call.get("id"))} for call in message.get("tool_calls", ())]
        return {**message, "tool_calls": calls} if calls else message

    return list(map(shortened, messages))
