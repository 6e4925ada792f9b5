"""Taking tool calls out of a reply's text, as it streams."""

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pyengine.text.streaming import StopStrings
from pyengine.text.tools.definitions import NAME, Tool, ToolCall
from pyengine.text.tools.json_schema import bare_string, resolved
from pyengine.text.tools.syntaxes import Syntax

CALL_ID = "[A-Za-z0-9]{9}"  # Mistral's templates refuse any other
KEY = r"[\w.$-]+"  # one that can be written without quotes
_WORDS = {"True": True, "False": False, "None": None}
XML_CLOSER = "\n</parameter>"
_JSON = json.JSONDecoder()


class CallParser:
    """Passes text on until a call starts, and holds the rest. `finish` fills `calls`."""

    def __init__(self, syntax: Syntax, tools: Sequence[Tool]) -> None:
        self.calls: list[ToolCall] = []
        self._syntax = syntax
        self._tools = {tool.name: tool for tool in tools}
        self._trigger = StopStrings(syntax.trigger)
        self._at_start = True
        self._space = ""  # white space is dropped if a call follows it
        self._held: list[str] = []

    def push(self, text: str) -> str:
        """The part of the reply's text that is now known to be no call."""
        if not self._tools or not text:
            return text
        at_start, self._at_start = self._at_start, False
        unmarked = self._syntax.unmarked
        if self._held or (at_start and unmarked and text.startswith(unmarked)):
            self._held.append(text)
            return ""
        text = self._space + self._trigger.push(text)
        if self._trigger.stopped:
            self._held = [self._syntax.trigger, self._trigger.after]
        certain = text.rstrip()
        self._space = text[len(certain) :]
        return certain

    def finish(self) -> str:
        """The remaining text, which includes a call that was cut off if none is whole."""
        held = "".join(self._held)
        self.calls = _Reader(held, self._syntax, self._tools).calls()
        return "" if self.calls else self._space + self._trigger.finish() + held


class _Reader:
    """Reads what the grammar of calls lets a model write. A ValueError ends the reading."""

    def __init__(self, text: str, syntax: Syntax, tools: Mapping[str, Tool]) -> None:
        self._text, self._at = text, 0
        self._syntax, self._tools = syntax, tools

    def calls(self) -> list[ToolCall]:
        """Those that are whole."""
        syntax = self._syntax
        calls: list[ToolCall] = []
        if self._skip(syntax.begin) or syntax.unmarked:
            with suppress(ValueError, RecursionError):
                while not calls or self._skip(syntax.separator or ""):
                    calls.append(self._call())
        return calls

    def _call(self) -> ToolCall:
        # The model's own id is not kept: it would not differ from one turn to the next.
        name, arguments = "", None
        for piece in self._syntax.pieces:
            if piece == "%name":
                name = self._take(NAME)
            elif piece == "%arguments" and name in self._tools:
                arguments = self._arguments(self._tools[name])
            else:
                self._take(CALL_ID if piece == "%id" else re.escape(piece))
        if not isinstance(arguments, dict):
            raise ValueError
        return ToolCall(os.urandom(5).hex()[:9], name, arguments)

    def _arguments(self, tool: Tool) -> Any:
        match self._syntax.notation:
            case "xml":
                return dict(self._xml_parameters(tool))
            case "python":
                return self._members(")", "=")
        return self._value()

    def _xml_parameters(self, tool: Tool) -> Iterator[tuple[str, Any]]:
        root = tool.parameters
        properties = resolved(root, root).get("properties", {})
        while self._skip("<parameter="):
            key = self._until(">\n")
            string = bare_string(properties.get(key), root)
            if string is None:
                yield key, self._value()
                self._take(XML_CLOSER)
            else:
                text = self._until(XML_CLOSER)
                yield key, None if text in string.nulls else text
            self._take("\n")

    def _value(self) -> Any:
        """JSON, with Python's words, and with Gemma's quotes and bare keys."""
        self._skip(" ")
        quote = self._syntax.quote
        if quote and self._skip(quote):
            return self._until(quote)
        if self._skip("{"):
            members = self._members("}", ":")
            self._take("}")
            return members
        if self._skip("["):
            items = []
            while not self._skip("]"):
                items.append(self._value())
                self._skip(",")
            return items
        for word, value in _WORDS.items():
            if self._skip(word):
                return value
        value, self._at = _JSON.raw_decode(self._text, self._at)
        return value

    def _members(self, closer: str, assignment: str) -> dict[str, Any]:
        members = {}
        while not self._text.startswith(closer, self._at):
            self._take(",? ?")
            key = self._value() if self._text.startswith('"', self._at) else self._take(KEY)
            self._take(assignment)
            members[key] = self._value()
        return members

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self._at)
        self._at += found * len(text)
        return found

    def _take(self, pattern: str) -> str:
        match = re.compile(pattern).match(self._text, self._at)
        if match is None:
            raise ValueError
        self._at = match.end()
        return match[0]

    def _until(self, closer: str) -> str:
        start, end = self._at, self._text.index(closer, self._at)
        self._at = end + len(closer)
        return self._text[start:end]
