"""A tool, however it was given, and a call of one."""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from pyengine.schemas.json_schema import JsonSchema

if TYPE_CHECKING:
    from pyengine.schemas.schema import Schema

NAME = r"[A-Za-z0-9_.:/-]{1,128}"
_PARAMETERS = ("parameters", "inputSchema", "input_schema")  # to OpenAI, MCP and Anthropic
_RESULTS = ("outputSchema", "output_schema", "response", "returns")
_ONLY_PROPERTIES = {"type", "properties", "required", "title", "description", "$schema"}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: JsonSchema
    from_python: ClassVar[bool] = False

    @property
    def schema(self) -> "Schema":
        from pyengine.schemas.schema import schema_of

        given = self.parameters
        # Here an empty list of properties means no arguments. Elsewhere it means any keys.
        if given.keys() <= _ONLY_PROPERTIES and "properties" in given and not given.get("required"):
            given = given | {"additionalProperties": False}
        return schema_of(given, self.from_python)

    def as_dict(self) -> dict[str, Any]:
        """OpenAI's shape, which is what templates read."""
        return {"type": "function", "function": dict(vars(self))}


class _PythonTool(Tool):
    """Its patterns and times mean what they do to Python."""

    from_python = True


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
    make = _PythonTool if callable(given) else Tool
    if callable(given):
        from pyengine.schemas.python_types import parameters_of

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
        raise ValueError(f"tools: the name {name!r:.60} may have only letters, digits and _.:/-")
    description = function.get("description") or ""
    if not isinstance(description, str):
        raise ValueError(f"tools: the description of {name} must be a string")
    return make(name, description, _parameters(name, function))


def _parameters(name: str, function: Mapping[str, Any]) -> JsonSchema:
    """Other fields, such as `strict` or MCP's `annotations`, say nothing about a call."""
    given = next(filter(None, map(function.get, _PARAMETERS)), None)
    if given is None:
        for field, value in function.items():
            if field not in _RESULTS and isinstance(value, Mapping) and "properties" in value:
                raise ValueError(f"tools: {name} has {field!r:.60} where 'parameters' is expected")
        given = {"properties": {}}
    kind = given.get("type", "object") if isinstance(given, Mapping) else None
    if not re.search("object|dict", str(kind), re.IGNORECASE):
        raise ValueError(f"tools: the parameters of {name} must be the JSON Schema of an object")
    return {"type": "object", **given}


def _docstring(given: Callable[..., Any]) -> str | None:
    if isinstance(given, type):  # getdoc would fall back on that of pydantic's BaseModel
        text = inspect.cleandoc(given.__doc__ or "")
        # A dataclass or a NamedTuple that has none is given its signature.
        return "" if re.fullmatch(rf"{re.escape(given.__name__)}\(.*\)", text) else text
    return inspect.getdoc(given)
