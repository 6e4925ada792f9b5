"""The body of a request to /v1/responses, restated as chat messages."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AliasChoices, BeforeValidator, Field

from pyengine.server.bodies import Many, Shape
from pyengine.server.conversations import ConversationBody
from pyengine.server.errors import ApiError, Json
from pyengine.server.pictures import with_media_named
from pyengine.server.tools import Call, Toolbox

_ITEM_LABELS = ("type", "id", "call_id", "status")


class TextPart(Shape):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = Field(validation_alias=AliasChoices("text", "refusal"))


class ImagePart(Shape):
    type: Literal["input_image"]
    image_url: str | Json | None = None
    detail: str = "auto"


Content = str | Many[Annotated[TextPart | ImagePart, Field(discriminator="type")]]


class Message(Shape):
    type: Literal["message"]
    role: str
    content: Content = ""


class Reasoning(Shape):
    """Another provider's `encrypted_content` cannot be read, but its summary can."""

    type: Literal["reasoning"]
    content: Many[TextPart] = Field(default_factory=list)
    summary: Many[TextPart] = Field(default_factory=list)


class ToolCall(Shape):
    type: Literal["function_call", "custom_tool_call"]
    call_id: str
    name: str
    arguments: str = Field(validation_alias=AliasChoices("arguments", "input"))
    namespace: str | None = None


class ToolOutput(Shape):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Annotated[Content, BeforeValidator(with_media_named)] = ""


class AdditionalTools(Shape):
    type: Literal["additional_tools"]
    tools: Many[Json]


def _in_a_known_form(item: object) -> object:
    """A history that began with another provider may hold the work of its built-in tools."""
    if not isinstance(item, dict):
        return item
    kind = str(item.get("type") or "message")
    if kind.startswith(("function_", "custom_tool_")) or not kind.endswith(("_call", "_output")):
        return item | {"type": kind}
    details = {name: value for name, value in item.items() if name not in _ITEM_LABELS}
    text = json.dumps(details, ensure_ascii=False)
    call_id = item.get("call_id")
    if call_id is None:  # the provider ran the tool, so no output will follow
        return {"type": "message", "role": "assistant", "content": f"[{kind}: {text}]"}
    if kind.endswith("_output"):
        return {"type": "function_call_output", "call_id": call_id, "output": text}
    name = kind.removesuffix("_call")
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": text}


Item = Annotated[
    Message | Reasoning | ToolCall | ToolOutput | AdditionalTools,
    Field(discriminator="type"),
    BeforeValidator(_in_a_known_form),
]


class ResponseBody(ConversationBody):
    input: str | Annotated[Many[Item], Field(min_length=1)]
    instructions: str | None = None

    @cached_property
    def toolbox(self) -> Toolbox:
        items = [item for item in self._items() if isinstance(item, AdditionalTools)]
        added = [tool for item in items for tool in item.tools]
        return Toolbox((self.tools or []) + added if added else self.tools, self.tool_choice)

    def messages(self) -> list[Json]:
        messages: list[Json] = []
        for item in self._items():
            _add(messages, item)
        if not self.instructions:
            return messages
        if messages and messages[0]["role"] in ("system", "developer"):
            first, *rest = messages
            return [first | {"content": f"{self.instructions}\n\n{first['content']}"}, *rest]
        return [{"role": "system", "content": self.instructions}, *messages]

    def _items(self) -> list[Item]:
        if isinstance(self.input, str):
            return [Message(type="message", role="user", content=self.input)]
        return self.input


def _add(messages: list[Json], item: Item) -> None:
    """Reasoning, text and calls are separate items here, but one assistant message in a chat."""
    match item:
        case Reasoning():
            if reasoning := _text(item.content or item.summary):
                messages.append(
                    {"role": "assistant", "content": "", "reasoning_content": reasoning}
                )
        case Message(role="assistant") if _ends_with_assistant(messages) and (
            not messages[-1]["content"] or "tool_calls" in messages[-1]
        ):
            texts = [messages[-1]["content"], _text(item.content)]
            messages[-1]["content"] = "\n\n".join(filter(None, texts))
        case Message():
            content = _content(item.content) if item.role == "user" else _text(item.content)
            messages.append({"role": item.role, "content": content})
        case ToolCall():
            if not _ends_with_assistant(messages):
                messages.append({"role": "assistant", "content": ""})
            custom = item.type == "custom_tool_call"
            call = Call(item.call_id, item.name, item.arguments, item.namespace, custom)
            messages[-1].setdefault("tool_calls", []).append(call.for_history())
        case ToolOutput():
            content = _content(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})


def _ends_with_assistant(messages: list[Json]) -> bool:
    return bool(messages) and messages[-1]["role"] == "assistant"


def _content(content: str | Sequence[TextPart | ImagePart]) -> str | list[Json]:
    if isinstance(content, str) or all(isinstance(part, TextPart) for part in content):
        return _text(content)
    return [
        part.model_dump() | ({"type": "text"} if isinstance(part, TextPart) else {})
        for part in content
    ]


def _text(content: str | Sequence[TextPart | ImagePart]) -> str:
    if isinstance(content, str):
        return content
    texts = [part.text for part in content if isinstance(part, TextPart)]
    if len(texts) < len(content):
        raise ApiError(400, "input: only a user or a tool can send an input_image", "input")
    return "".join(texts)
