"""Reading the text of tool calls, in any family's syntax."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pyengine.errors import InvalidReplyError
from pyengine.schemas.schema import DECODER, Schema, compiling, object_of
from pyengine.schemas.shapes import Shape, shapes_of
from pyengine.text.tools.definitions import NAME, Tool, ToolCall
from pyengine.text.tools.syntaxes import CALL_ID, Syntax

KEY = r"[\w.$-]+"  # one that can be written without quotes
_WORDS = {"True": True, "False": False, "None": None}
XML_CLOSER = "\n</parameter>"
# An apostrophe before a letter does not end such a string: templates do not escape it.
SINGLE_QUOTED = r"""'([^'\\]|\\['"\\nrt]|'[a-z])*'"""
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t"}


class CallReader:
    """Reads what the grammar of calls lets a model write. A ValueError ends the reading."""

    def __init__(self, text: str, syntax: Syntax, tools: Mapping[str, Tool]) -> None:
        self._text = text
        self._at = 0
        self._syntax = syntax
        self._tools = tools

    def calls(self) -> list[ToolCall]:
        """Those that are whole."""
        syntax = self._syntax
        calls: list[ToolCall] = []
        if not self._skip(syntax.begin) and not syntax.unmarked:
            return calls
        try:
            while not calls or self._skip(syntax.separator or ""):
                self._skip("\n")
                calls.append(self._call())
        except InvalidReplyError:
            raise
        except (ValueError, RecursionError):
            pass
        return calls

    def _call(self) -> ToolCall:
        # The model's own id is not kept: it would not differ from one turn to the next.
        name = ""
        arguments = None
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
                return object_of(self._xml_parameters(tool))
            case "python":
                return self._members(")", "=")
        return self._value()

    def _xml_parameters(self, tool: Tool) -> Iterator[tuple[str, Any]]:
        while self._skip("<parameter="):
            key = self._until(">\n")
            text = self._until(XML_CLOSER)
            self._take("\n")
            yield key, self._bare_value(text, tool.schema, key)

    def _bare_value(self, text: str, schema: Schema, key: str) -> Any:
        """Only the schema tells whether 12 is a number or a string."""
        reader = CallReader(text, self._syntax, self._tools)
        with compiling():
            shapes = _shapes_of_argument(schema, key)
            if any(text in shape.values for shape in shapes):
                return text
            if not any(shape.kind == "string" for shape in shapes):
                return reader._value()
            with suppress(ValueError):
                value = reader._value()
                if reader._at == len(text) and not isinstance(value, str):
                    return value if any(schema.fits(value, each.parts) for each in shapes) else text
        return text

    def _value(self) -> Any:
        """JSON, with Python's words and quotes, and with Gemma's quotes and bare keys."""
        self._skip(" ")
        quote = self._syntax.quote
        if quote and self._skip(quote):
            return self._until(quote)
        if self._text.startswith("'", self._at):
            escaped = self._take(SINGLE_QUOTED)[1:-1]
            return re.sub(r"\\(.)", lambda match: _ESCAPED.get(match[1], match[1]), escaped)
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
        value, self._at = DECODER.raw_decode(self._text, self._at)
        return value

    def _members(self, closer: str, assignment: str) -> dict[str, Any]:
        members = []
        while not self._text.startswith(closer, self._at):
            self._take(",? ?")
            key = self._value() if self._text.startswith('"', self._at) else self._take(KEY)
            self._take(assignment)
            members.append((key, self._value()))
        return object_of(members)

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
        start = self._at
        end = self._text.index(closer, start)
        self._at = end + len(closer)
        return self._text[start:end]


def _shapes_of_argument(schema: Schema, key: str) -> list[Shape]:
    shapes = []
    for whole in shapes_of(schema, [schema.root, {"type": ["object"]}]):
        if whole.values:
            shapes += shapes_of(schema, [{"enum": [value.get(key) for value in whole.values]}])
        elif key in whole.listed() or whole.is_open():
            shapes += shapes_of(schema, whole.member(key))
    return shapes
