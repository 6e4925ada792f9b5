"""The grammar of tool calls in a family's syntax, with arguments that fit each tool's schema."""

import re

from pyengine.sampling.lark import Rules, either
from pyengine.sampling.notations import arguments_rule
from pyengine.schemas.schema import compiling
from pyengine.text.tools import Tool, ToolUse
from pyengine.text.tools.syntaxes import CALL_ID, Syntax

_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |.')


def calls_rule(rules: Rules, use: ToolUse) -> str:
    """One or more calls, from after the syntax's trigger to their end."""
    syntax = use.syntax
    arguments = {tool.name: _arguments(rules, syntax, tool) for tool in use.callable}

    def call(pieces: list[str]) -> str:
        return either(*(_call(rules, syntax, pieces, *tool) for tool in arguments.items()))

    pieces = syntax.pieces
    if syntax.begin:
        first = f"{rules.literal(syntax.begin.removeprefix(syntax.trigger))} {call(pieces)}"
    else:
        first = call([pieces[0].removeprefix(syntax.trigger), *pieces[1:]])
    if use.parallel and syntax.separator is not None:
        blank_line = '"\\n"?' if syntax.separator == "\n" else ""
        first += f" ({rules.literal(syntax.separator)} {blank_line} {call(pieces)})*"
    return rules.rule(f"{first} {rules.literal(syntax.end)}")


def _arguments(rules: Rules, syntax: Syntax, tool: Tool) -> str:
    try:
        with compiling():
            rule = arguments_rule(rules, syntax, tool.schema)
    except ValueError as error:
        raise ValueError(f"tools: in the parameters of {tool.name}, {error}") from None
    if rule is None:
        raise ValueError(f"tools: no arguments fit the parameters of {tool.name}")
    return rule


def _call(rules: Rules, syntax: Syntax, pieces: list[str], name: str, arguments: str) -> str:
    def literal(text: str) -> str:
        # An unmarked call competes with a JSON answer, so the lexer must cut both alike.
        parts = _JSON_TOKEN.findall(text) if syntax.unmarked else [text]
        return " ".join(map(rules.literal, parts))

    slots = {"%arguments": arguments, "%id": f"/{CALL_ID}/"}
    parts: list[str] = []
    text = ""
    for piece in pieces:
        if piece in slots:
            parts += [literal(text), slots[piece]]
            text = ""
        else:
            text += name if piece == "%name" else piece
    return " ".join([*parts, literal(text)])
