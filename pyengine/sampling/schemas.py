"""The forms that `schema=` takes: each becomes a grammar and a way to parse the reply."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, get_origin

from pyengine.sampling.options import Grammar
from pyengine.sampling.patterns import UNWRITABLE, terminal_of, within_json
from pyengine.text.tools.json_schema import JsonSchema, keywords, subschemas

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
_NEAREST_TO_ZERO = 1e-30  # llguidance spells a bound out digit by digit


class Form(NamedTuple):
    lark: str
    parse: Callable[[str], Any]


def form_of(schema: Any) -> Form:
    if isinstance(schema, Mapping):
        return Form(f"start: {json_rule(prepared(schema))}", json.loads)
    if isinstance(schema, type) or get_origin(schema):
        from pyengine.text.tools.python_types import translate

        typed = translate(schema)
        lark = f"start: {json_rule(prepared(typed.schema))}"
        return Form(lark, typed.build)
    if isinstance(schema, re.Pattern):
        return Form(f"start: {terminal_of(schema)}", str)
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
        _check_values(part)
        _narrow_bounds(part)
        _narrow_patterns(part)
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
    least, required = part.get("minProperties"), part.get("required", [])
    if not isinstance(required, list) or not all(isinstance(name, str) for name in required):
        raise ValueError(f"the schema keyword 'required' takes a list of names, not {required!r}")
    # A grammar can count keys, but cannot keep a model from writing one of them twice.
    if isinstance(least, int) and least > len(required) + 1:
        raise ValueError(f"the schema keyword 'minProperties' cannot be enforced at {least}")


def _check_values(part: JsonSchema) -> None:
    """llguidance would round a huge integer, and leave out a control character."""
    for name in keywords(part) - {"pattern", "patternProperties"}:
        for value in _leaves(part[name], deep=name in ("enum", "const")):
            if isinstance(value, int) and abs(value) > 2**53:
                raise ValueError(f"the schema keyword {name!r} cannot be enforced beyond 2**53")
            if isinstance(value, str) and (found := re.search(f"[{UNWRITABLE}]", value)):
                raise ValueError(f"the schema keyword {name!r} cannot hold {found[0]!r}")


def _leaves(value: Any, deep: bool) -> Iterator[Any]:
    """The scalars of a value. Unless `deep`, an object is a schema, and only its keys count."""
    if isinstance(value, dict):
        value = [*value, *(value.values() if deep else ())]
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item, deep)
    else:
        yield value


def _narrow_bounds(part: JsonSchema) -> None:
    """llguidance lets the whole number through for 0 < x < 0.5, or for -1.5 < x < -1."""
    for name, inwards in ("exclusiveMinimum", 1), ("exclusiveMaximum", -1):
        bound = part.get(name)
        if isinstance(bound, int | float) and not isinstance(bound, bool) and bound * inwards >= 0:
            nearest = math.nextafter(bound, inwards * math.inf)
            part[name] = nearest if bound else inwards * _NEAREST_TO_ZERO


def _narrow_patterns(part: JsonSchema) -> None:
    if isinstance(pattern := part.get("pattern"), str):
        part["pattern"] = within_json(pattern)
    if isinstance(named := part.get("patternProperties"), dict):
        part["patternProperties"] = {within_json(key): value for key, value in named.items()}
        if len(part["patternProperties"]) < len(named):
            raise ValueError("the schema keyword 'patternProperties' has two equivalent patterns")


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


def _lark_of(grammar: Grammar) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar.text.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # its GBNF reader raises nothing more particular
        raise ValueError(f"schema's grammar is neither Lark nor GBNF: {error}") from None
