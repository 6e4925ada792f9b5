"""OpenAI's kinds of tools as the functions that a model can call, and its calls in their kind."""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass

import pyengine
from pyengine.server.errors import ApiError, Json
from pyengine.server.logs import OnceEach

log = logging.getLogger(__name__)
log.addFilter(OnceEach())

_NO_TOOL_LEFT = (
    "tools: this server runs no built-in tools, and no custom ones with a Lark grammar; "
    "offer functions"
)


@dataclass(frozen=True)
class Call:
    """A call as clients know it. `text` is a function's arguments or a custom tool's input."""

    id: str
    name: str
    text: str
    namespace: str | None = None
    custom: bool = False

    def for_history(self) -> Json:
        arguments = json.dumps({"input": self.text}) if self.custom else self.text
        function = {"name": _full_name(self.namespace, self.name), "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


@dataclass(frozen=True)
class _Tool:
    name: str
    namespace: str | None
    custom: bool
    function: Json  # what the model is shown


class Toolbox:
    """The tools of one request. `options` holds `tools` and `tool_choice`, where it sets them."""

    def __init__(self, tools: list[Json] | None, choice: str | Json | None) -> None:
        self.options: Json = {}
        self._tools = {tool.function["name"]: tool for tool in _offered(tools or [])}
        offered = list(self._tools.values())
        if tools and not offered and choice != "none":
            raise ApiError(400, _NO_TOOL_LEFT, "tools")
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            allowed = _details(choice)
            offered = _only(offered, allowed.get("tools"))
            choice = allowed.get("mode", "auto")
        if tools is not None:
            functions = [{"type": "function", "function": tool.function} for tool in offered]
            self.options["tools"] = functions
        if choice is not None:
            self.options["tool_choice"] = _choice(choice)

    def call(self, call: pyengine.ToolCall) -> Call:
        arguments = call.as_dict()["function"]["arguments"]
        tool = self._tools.get(call.name)
        if tool is None:  # one of the server's own, from --tools
            return Call(call.id, call.name, arguments)
        text = call.arguments["input"] if tool.custom else arguments
        return Call(call.id, tool.name, text, tool.namespace, tool.custom)


def _details(item: Json) -> Json:
    """A chat nests an item's details under its type. A response has them beside the type."""
    nested = item.get(str(item.get("type") or "function"))
    return nested if isinstance(nested, dict) else item


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _name(item: Json, param: str) -> str:
    name = _details(item).get("name")
    if not isinstance(name, str):
        raise ApiError(400, f"{param}: {item!r:.60} has no name", param)
    return name


def _listed(tools: object, param: str) -> list[Json]:
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise ApiError(400, f"{param}: expected a list of tools, not {tools!r:.60}", param)
    return tools


def _offered(tools: list[Json], namespace: str | None = None) -> Iterator[_Tool]:
    """A model may always do without a tool, so one that cannot run here is left out."""
    for tool in tools:
        kind = tool.get("type") or "function"
        details = _details(tool)
        if kind == "namespace":
            yield from _offered(_listed(details.get("tools"), "tools"), _name(tool, "tools"))
            continue
        if kind == "function":
            parameters = details.get("parameters") or details.get("input_schema")
        elif kind == "custom" and (text := _input_schema(details.get("format"))):
            parameters = {
                "type": "object",
                "properties": {"input": text},
                "required": ["input"],
                "additionalProperties": False,
            }
        else:
            log.warning(
                "The tool %.60r cannot run here, and is left out.", details.get("name", kind)
            )
            continue
        name = _name(tool, "tools")
        function = {
            "name": _full_name(namespace, name),
            "description": details.get("description"),
            "parameters": parameters,
        }
        yield _Tool(name, namespace, kind == "custom", function)


def _input_schema(form: object) -> Json | None:
    """The schema of a custom tool's text, or None if no schema can hold the text to its format."""
    if not isinstance(form, dict) or form.get("type") == "text":
        return {"type": "string"}
    grammar = _details(form)
    if grammar.get("syntax") == "regex":
        return {"type": "string", "pattern": f"^(?:{grammar.get('definition')})$"}
    return None


def _only(tools: list[_Tool], allowed: object) -> list[_Tool]:
    names = [_details(item).get("name") for item in _listed(allowed, "tool_choice")]
    return [tool for tool in tools if tool.name in names or (tool.namespace or "") in names]


def _choice(choice: str | Json) -> str | Json:
    if not isinstance(choice, dict):
        return "required" if choice == "any" else choice
    kind = choice.get("type") or "function"
    if kind in ("auto", "none", "required", "any"):
        return _choice(kind)
    if kind not in ("function", "custom"):
        message = f"tool_choice: this server has no built-in tool {kind!r:.60}"
        raise ApiError(400, message, "tool_choice")
    name = _full_name(choice.get("namespace"), _name(choice, "tool_choice"))
    return {"type": "function", "function": {"name": name}}
