"""The forms that `schema=` takes: each becomes a grammar and a way to parse the reply."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from pyengine.text.tools.json_schema import JsonSchema, keywords, subschemas
from pyengine.text.tools.python_types import translate

ENFORCED = frozenset([
    "type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf",
    "properties", "required", "additionalProperties", "patternProperties",
    "minProperties", "maxProperties", "items", "prefixItems", "minItems", "maxItems",
    "minLength", "maxLength", "pattern", "format",
    "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf",
])  # fmt: skip
# With no choice of white space a model cannot pad for ever, and more of its tokens are forced.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# With \u escapes a model could spell a listed key a second time, and give it any value.
_ESCAPES = {"json_allowed_escapes": 'nrbtf\\"'}
# llguidance's formats let through the year 0, second 60, and 29 February of any year.
_BY_FOUR = "(0[48]|[2468][048]|[13579][26])"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DATE = rf"({_YEAR}-((0[13-9]|1\d)-\d\d|02-([01]\d|2[0-8]))|(\d\d{_BY_FOUR}|{_BY_FOUR}00)-02-29)"
_TIME = r"\d\d:\d\d:[0-5]"
_CALENDAR = {"date": f"^{_DATE}", "time": f"^{_TIME}", "date-time": f"^{_DATE}T{_TIME}"}
_REGEX_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s"}


@dataclass(frozen=True)
class Grammar:
    """A context-free grammar for `schema=`, in llguidance's Lark syntax or llama.cpp's GBNF."""

    text: str


class Form(NamedTuple):
    lark: str
    parse: Callable[[str], Any]


def form_of(schema: Any) -> Form:
    if isinstance(schema, Mapping):
        return Form(f"start: {json_rule(prepared(schema))}", json.loads)
    if isinstance(schema, type):
        typed = translate(schema)
        lark = f"start: {json_rule(prepared(typed.schema))}"
        return Form(lark, lambda text: typed.build(json.loads(text)))
    if isinstance(schema, re.Pattern):
        return Form(f"start: {_regex_of(schema)}", str)
    if isinstance(schema, Grammar):
        return Form(_lark_of(schema), str)
    if not schema or not all(isinstance(choice, str) and choice for choice in schema):
        raise ValueError(f"schema's choices must be one or more strings, not {schema!r:.80}")
    return Form(f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, schema))}", str)


def prepared(schema: Mapping[str, Any]) -> JsonSchema:
    """A copy whose keywords are all known, and whose objects have only the listed properties."""
    try:
        copy: JsonSchema = json.loads(json.dumps(dict(schema), allow_nan=False))
        parts = list(subschemas(copy))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not JSON: {error}") from None
    for part in parts:
        _check_keywords(part)
        part.pop("$schema", None)
    # Closing an object only narrows it, unless it is merged with another or compared to one.
    if not any(_combines(keywords(part)) for part in parts):
        for part in filter(lists_its_properties, parts):
            part["additionalProperties"] = False
    for part in parts:
        if pattern := _CALENDAR.get(str(part.get("format"))):
            part["allOf"] = [{"allOf": part.get("allOf", [{}])}, {"pattern": pattern}]
    return copy


def _check_keywords(part: JsonSchema) -> None:
    if unknown := keywords(part) - ENFORCED:
        names = ", ".join(map(repr, sorted(unknown)))
        raise ValueError(f"the schema keyword {names:.200} cannot be enforced; remove it")
    for name in keywords(part):
        for value in part[name] if isinstance(part[name], list) else [part[name]]:
            if isinstance(value, int) and abs(value) > 2**53:  # llguidance would round it
                raise ValueError(f"the schema keyword {name!r} cannot be enforced beyond 2**53")
    least, required = part.get("minProperties"), part.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError(f"the schema keyword 'required' takes a list of names, not {required!r}")
    # A grammar can count keys, but cannot keep a model from writing one of them twice.
    if isinstance(least, int) and least > len(required) + 1:
        raise ValueError(f"the schema keyword 'minProperties' cannot be enforced at {least}")


def _combines(rules: set[str]) -> bool:
    has_siblings = len(rules - {"type"}) > 1
    return bool(rules & {"allOf", "oneOf"} or (rules & {"anyOf", "$ref"} and has_siblings))


def lists_its_properties(part: JsonSchema) -> bool:
    """Whether an object is described by no more than a list of properties, some required."""
    rules = keywords(part) - {"type", "required"}
    if part.get("additionalProperties") is False:
        rules.remove("additionalProperties")
    return (
        rules == {"properties"}
        and isinstance(part["properties"], dict)
        and set(part.get("required", ())) <= part["properties"].keys()
    )


def json_rule(schema: JsonSchema) -> str:
    return f"%json {json.dumps(schema | {'x-guidance': _LAYOUT | _ESCAPES})}"


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    r"""A Lark terminal. \d and \w are ASCII, as nobody wants a postcode in Tamil digits."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def _regex_of(pattern: re.Pattern[str]) -> str:
    if not isinstance(pattern.pattern, str):
        raise TypeError("schema's regular expression must be compiled from str, not bytes")
    if pattern.flags & re.VERBOSE:
        raise ValueError("schema's regular expression cannot be re.VERBOSE; write it on one line")
    flags = "".join(letter for flag, letter in _REGEX_FLAGS.items() if pattern.flags & flag)
    return regex(f"(?{flags}){pattern.pattern}" if flags else pattern.pattern)


def _lark_of(grammar: Grammar) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar.text.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # its GBNF reader raises nothing more particular
        raise ValueError(f"schema's grammar is neither Lark nor GBNF: {error}") from None
