"""The grammar of tool calls in a family's syntax, with arguments that fit each tool's schema."""

import copy
import json
import re
from typing import Any

from pyengine.sampling.lark import ANY_TEXT, Rules, either, refusal
from pyengine.sampling.schemas import json_rule, lists_its_properties, prepared, quoted
from pyengine.text.tools import Tool, ToolUse
from pyengine.text.tools.calls import CALL_ID, KEY, XML_CLOSER
from pyengine.text.tools.json_schema import (
    JsonSchema,
    alternatives,
    bare_string,
    choices,
    is_plain_string,
    is_type,
    keywords,
    resolved,
    subschemas,
)
from pyengine.text.tools.syntaxes import Syntax

_PYTHON_WORDS = {"boolean": ("True", "False"), "null": ("None",)}
_JSON_TOKEN = re.compile(r'"[^"]*"|[:,] |.')


def calls_rule(rules: Rules, use: ToolUse) -> str:
    """One or more calls, from after the syntax's trigger to their end."""
    syntax = use.syntax
    arguments = {tool.name: _Arguments(rules, syntax, tool).rule() for tool in use.callable}

    def call(pieces: list[str]) -> str:
        return either(*(_call(rules, syntax, pieces, *tool) for tool in arguments.items()))

    begin, pieces = syntax.begin, syntax.pieces
    if begin:
        first = f"{rules.literal(begin.removeprefix(syntax.trigger))} {call(pieces)}"
    else:
        first = call([pieces[0].removeprefix(syntax.trigger), *pieces[1:]])
    if use.parallel and syntax.separator is not None:
        first += f" ({rules.literal(syntax.separator)} {call(pieces)})*"
    return rules.rule(f"{first} {rules.literal(syntax.end)}")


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
            parts, text = [*parts, literal(text), slots[piece]], ""
        else:
            text += name if piece == "%name" else piece
    return " ".join([*parts, literal(text)])


class _Arguments:
    """The common shapes are spelled in the family's notation, and any other value as JSON.

    So every keyword of a schema holds in every notation, and the parser reads both spellings.
    """

    def __init__(self, rules: Rules, syntax: Syntax, tool: Tool) -> None:
        self._rules, self._syntax, self._name = rules, syntax, tool.name
        self._root = prepared(tool.parameters)
        self._gemma_rules: dict[str, str] = {}

    def rule(self) -> str:
        notation, root = self._syntax.notation, self._root
        if notation == "json":
            return self._rules.rule(json_rule(root))
        _check_is_sound(root)
        if notation == "gemma":
            return self._gemma(root)
        schema = resolved(root, root)
        if not _has_bare_keys(schema):
            extra = keywords(schema) - {"type", "properties", "required"}
            raise ValueError(
                f"tools: {self._syntax.family} writes arguments one by one, so {self._name} must "
                f"list them all under 'properties' with plain names; it has {sorted(extra)}"
            )
        write, separator = (self._xml, "") if notation == "xml" else (self._python, '", "')
        members = {key: write(key, value) for key, value in schema["properties"].items()}
        return self._sequence(members, schema, separator)

    def _sequence(self, members: dict[str, str], schema: JsonSchema, separator: str) -> str:
        """The members in order, the optional ones perhaps left out."""
        from_here, after_one = '""', '""'
        for key, body in reversed(members.items()):
            member, required = self._rules.rule(body), key in schema.get("required", ())
            skipping = "" if required else f" | {from_here}"
            from_here = self._rules.rule(f"{member} {after_one}{skipping}")
            after_one = self._rules.rule(
                f"({separator} {member}){'' if required else '?'} {after_one}"
            )
        return from_here

    def _python(self, key: str, schema: Any) -> str:
        return f"{quoted(key + '=')} {self._with_words(schema, also_json=False)}"

    def _xml(self, key: str, schema: Any) -> str:
        opener = quoted(f"<parameter={key}>\n")
        string = bare_string(schema, self._root)
        if string is None:
            words = self._with_words(schema, also_json=True)
            return f'{opener} {words} {quoted(XML_CLOSER)} "\\n"'
        text = either(_text(string.schema), *map(quoted, string.nulls))
        return f'{opener} {self._rules.until(text, XML_CLOSER)} "\\n"'

    def _with_words(self, schema: Any, also_json: bool) -> str:
        options: list[str] = []
        for branch in alternatives(schema, self._root):
            only_type = isinstance(branch, dict) and keywords(branch) == {"type"}
            words = _PYTHON_WORDS.get(str(branch["type"]), ()) if only_type else ()
            options += map(quoted, words)
            if also_json or not words:
                options.append(self._json(branch))
        return either(*options)

    def _gemma(self, schema: Any) -> str:
        key = json.dumps(schema)
        if key not in self._gemma_rules:
            name = self._gemma_rules[key] = self._rules.rule()
            branches = alternatives(schema, self._root)
            self._rules.rule(either(*map(self._gemma_branch, branches)), name)
        return self._gemma_rules[key]

    def _gemma_branch(self, schema: Any) -> str:
        rules, quote = self._rules, self._syntax.quote
        if is_plain_string(schema):
            return f"{rules.literal(quote)} {rules.until(_text(schema), quote)}"
        if is_type(schema, "object") and _has_bare_keys(schema):
            # Gemma's template sorts keys, so that is the order which the model has learnt.
            properties = sorted(schema["properties"].items(), key=lambda item: item[0].lower())
            members = {key: f"{quoted(key + ':')} {self._gemma(v)}" for key, v in properties}
            return f'"{{" {self._sequence(members, schema, quoted(","))} "}}"'
        if is_type(schema, "array") and keywords(schema) == {"type", "items"}:
            item = self._gemma(schema["items"])
            return f'"[" ({item} ("," {item})*)? "]"'
        return self._json(schema)

    def _json(self, schema: Any) -> str:
        """A part of the tool's schema, with the whole beside it for its references to point at."""
        part: JsonSchema = {"anyOf": [copy.deepcopy(schema)]}
        if any("$ref" in inner for inner in subschemas(part)):
            part["$defs"] = {"root": copy.deepcopy(self._root)}
            for inner in subschemas(part):
                if str(inner.get("$ref")).startswith("#"):
                    inner["$ref"] = "#/$defs/root" + inner["$ref"][1:]
        return self._rules.rule(json_rule(part))


def _check_is_sound(schema: JsonSchema) -> None:
    """llguidance will see only parts of it, and the code here trusts the types of its values."""
    from llguidance import LLMatcher

    if error := LLMatcher.validate_grammar(f"start: {json_rule(schema)}"):
        raise refusal(error)


def _has_bare_keys(schema: JsonSchema) -> bool:
    return lists_its_properties(schema) and all(re.fullmatch(KEY, k) for k in schema["properties"])


def _text(schema: JsonSchema) -> str:
    """A terminal for the unescaped text of a plain string."""
    if options := choices(schema):
        return either(*map(quoted, options))
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    text = ANY_TEXT if (least, most) == (0, "") else f"/(?s:.){{{least},{most}}}/"
    if (pattern := schema.get("pattern")) is not None:
        text = f"({text} & /{pattern}/)"  # `prepared` has restated it, to be matched whole
    return text
