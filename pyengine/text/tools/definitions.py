"""A tool, however it was given, and a call of one."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pyengine.text.tools.json_schema import JsonSchema

NAME = r"[A-Za-z0-9_.-]{1,128}"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonSchema

    def as_dict(self) -> dict[str, Any]:
        """OpenAI's shape, which is what templates read."""
        return {"type": "function", "function": dict(vars(self))}


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. `arguments` is JSON data that fits the tool's schema."""

    id: str
    name: str
    arguments: dict[str, Any]

    def as_dict(self) -> dict[str, Any]:
        """OpenAI's shape, for a message's "tool_calls"."""
        arguments = json.dumps(self.arguments, ensure_ascii=False)
        function = {"name": self.name, "arguments": arguments}
        return {"id": self.id, "type": "function", "function": function}


def define(given: Mapping[str, Any] | Callable[..., Any]) -> Tool:
    """From a typed function or class, or an OpenAI-style definition with or without its wrapper."""
    if callable(given):
        from pyengine.text.tools.python_types import parameters_of

        if not hasattr(given, "__name__"):
            raise TypeError(f"tools: {given!r:.60} has no name; wrap it in a typed function")
        given = {
            "name": given.__name__,
            "description": _docstring(given),
            "parameters": parameters_of(given),
        }
    if given.get("type", "function") != "function":
        raise ValueError(f"tools: the type {given['type']!r:.60} is not supported, only 'function'")
    function = given.get("function", given)
    if not isinstance(function, Mapping) or not isinstance(name := function.get("name"), str):
        raise ValueError(f'tools: {given!r:.60} has no {{"function": {{"name": "..."}}}}')
    if not re.fullmatch(NAME, name):
        raise ValueError(f"tools: the name {name!r:.60} may have only letters, digits, _, . and -")
    if unknown := function.keys() - {"type", "name", "description", "parameters", "strict"}:
        raise ValueError(f"tools: {name} has the unknown field {min(unknown)!r:.60}")
    description = function.get("description") or ""
    parameters = function.get("parameters") or {"properties": {}}
    if not isinstance(description, str):
        raise ValueError(f"tools: the description of {name} must be a string")
    if not isinstance(parameters, Mapping) or parameters.get("type", "object") != "object":
        raise ValueError(f"tools: the parameters of {name} must be the JSON Schema of an object")
    return Tool(name, description, {"type": "object", **parameters})


def _docstring(given: Callable[..., Any]) -> str | None:
    if isinstance(given, type):  # getdoc would fall back on that of pydantic's BaseModel
        text = inspect.cleandoc(given.__doc__ or "")
        # A dataclass or a NamedTuple that has none is given its signature.
        return "" if re.fullmatch(rf"{re.escape(given.__name__)}\(.*\)", text) else text
    return inspect.getdoc(given)
