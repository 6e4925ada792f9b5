"""Finding out what a chat template does with tools, by trying it."""

import re
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from pyengine.errors import Error
from pyengine.text.template import ChatTemplate
from pyengine.text.tools.definitions import Tool, ToolCall
from pyengine.text.tools.syntaxes import HERMES, SYNTAXES, Syntax


class Support(NamedTuple):
    """The syntax to use, and the parts of a conversation that the template writes by itself."""

    syntax: Syntax = HERMES
    system: bool = False
    definitions: bool = False
    calls: bool = False
    results: bool = False


_PARAMETERS = {"properties": {"x": {"type": "string", "description": "X"}}, "required": ["x"]}
_TOOL = Tool("probe", "probe_definition", {"type": "object", **_PARAMETERS})
_CALL = ToolCall("a1b2c3d4e", "probe", {"x": "probe_call"})
_SYSTEM = {"role": "system", "content": "probe_system"}
_TURNS: list[dict[str, Any]] = [
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "", "tool_calls": [_CALL.as_dict()]},
    {"role": "tool", "content": "probe_result", "tool_call_id": _CALL.id, "name": _CALL.name},
]
_known: WeakKeyDictionary[ChatTemplate, Support] = WeakKeyDictionary()


def support_of(template: ChatTemplate) -> Support:
    if template not in _known:
        _known[template] = _probe(template)
    return _known[template]


def _probe(template: ChatTemplate) -> Support:
    def rendered(messages: list[dict[str, Any]], tools: list[dict[str, Any]] | None) -> str:
        try:
            return template.sample(messages, tools)
        except (Error, ValueError):
            return ""  # a broken template fails again, aloud, on the real conversation

    text = rendered(_TURNS, [_TOOL.as_dict()])
    syntax = next((syntax for syntax in SYNTAXES if re.search(syntax.signature, text)), None)
    if syntax is None or "probe_definition" not in text:
        return Support()
    system = "probe_system" in rendered([_SYSTEM, *_TURNS], [_TOOL.as_dict()])
    return Support(syntax, system, True, "probe_call" in text, "probe_result" in text)
