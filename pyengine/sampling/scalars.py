"""Grammars for the strings and numbers of a shape. llguidance compiles most of them."""

import json
import math
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from pyengine.sampling.lark import ANY_TEXT, all_of
from pyengine.schemas.json_schema import JsonSchema
from pyengine.schemas.patterns import found_in_json
from pyengine.schemas.shapes import Shape
from pyengine.schemas.time_limit import seconds_left

# With \u escapes a model could write half a character.
_OPTIONS = {"whitespace_flexible": False, "json_allowed_escapes": 'nrbtf\\"'}
_EXACT_IN_A_FLOAT = 2**53  # llguidance reads every bound as a float
_LARGEST_INTEGER = 2**128
_NEAREST_TO_ZERO = 1e-30  # llguidance spells a bound out digit by digit
_LONGEST = 1_000_000


def json_string(shape: Shape) -> str | None:
    """A rule's body, or None if no string fits."""
    rules = _enforceable("string", _string_rules(shape))
    return None if rules is None else _json_rule("string", rules)


def bare_string(shape: Shape) -> str | None:
    """A terminal's body for the text, without quotes or escapes, or None if no string fits."""
    rules = _enforceable("string", _string_rules(shape))
    if rules is None:
        return None
    forms = {"minLength": "(?s:.){{{},}}", "maxLength": "(?s:.){{0,{}}}", "pattern": "{}"}
    texts = [forms[keyword].format(value) for rule in rules for keyword, value in rule.items()]
    return all_of(texts) if texts else ANY_TEXT


def number(shape: Shape) -> str | None:
    """A rule's body, or None if no number fits."""
    bounds = [
        {keyword: value} for keyword in ("minimum", "maximum") for value in shape.all(keyword)
    ]
    bounds += [{"exclusiveMinimum": _inside(value, 1)} for value in shape.all("exclusiveMinimum")]
    bounds += [{"exclusiveMaximum": _inside(value, -1)} for value in shape.all("exclusiveMaximum")]
    exact = [rule for rule in bounds if max(map(abs, rule.values())) <= _EXACT_IN_A_FLOAT]
    steps = [{"multipleOf": step} for step in shape.all("multipleOf")]
    if shape.kind == "integer" and exact != bounds and not steps:
        return _long_integer(shape)
    rules = _enforceable(shape.kind, exact + steps)
    return None if rules is None else _json_rule(shape.kind, rules)


def _string_rules(shape: Shape) -> list[JsonSchema]:
    expressions = [each for pattern in shape.patterns() for each in found_in_json(pattern)]
    rules: list[JsonSchema] = [{"pattern": f"^{expression}$"} for expression in expressions]
    least, most = shape.counts("Length")
    if least:
        rules.append({"minLength": least})
    if most is not None and most < _LONGEST:
        rules.append({"maxLength": most})
    return rules


def _inside(bound: float, inwards: int) -> float:
    """llguidance lets the whole number through for 0 < x < 0.5, or for -1.5 < x < -1."""
    if bound * inwards < 0 or abs(bound) > _EXACT_IN_A_FLOAT:
        return bound
    return math.nextafter(bound, inwards * math.inf) if bound else inwards * _NEAREST_TO_ZERO


def _enforceable(kind: str, rules: list[JsonSchema]) -> list[JsonSchema] | None:
    """As many of the rules as llguidance can combine; None if they contradict each other."""
    kept: list[JsonSchema] = []
    for rule in rules:
        seconds_left()
        complaint = _complaint(_json_rule(kind, [*kept, rule]))
        if "Unsatisfiable" in complaint:
            return None
        if not complaint:
            kept.append(rule)
    return kept


@lru_cache(maxsize=256)
def _complaint(body: str) -> str:
    return LLMatcher.validate_grammar(f"start: {body}").partition("\n")[0]


def _json_rule(kind: str, rules: list[JsonSchema]) -> str:
    schema: dict[str, Any] = {"type": kind, "allOf": rules or [{}], "x-guidance": _OPTIONS}
    return f"%json {json.dumps(schema)}"


def _long_integer(shape: Shape) -> str | None:
    lows = [*map(math.ceil, shape.all("minimum")), -_LARGEST_INTEGER]
    lows += [math.floor(bound) + 1 for bound in shape.all("exclusiveMinimum")]
    highs = [*map(math.floor, shape.all("maximum")), _LARGEST_INTEGER]
    highs += [math.ceil(bound) - 1 for bound in shape.all("exclusiveMaximum")]
    low = max(lows)
    high = min(highs)
    options = _naturals(max(low, 0), high)
    options += [f"-{digits}" for digits in _naturals(max(-high, 1), -low)]
    return f"/{'|'.join(options)}/" if options else None


def _naturals(low: int, high: int) -> list[str]:
    """Regular expressions for the numbers from `low` to `high`, a block of 10**n at a time."""
    options = []
    while low <= high:
        free_digits = 0
        while (
            low and low % 10 ** (free_digits + 1) == 0 and low + 10 ** (free_digits + 1) <= high + 1
        ):
            free_digits += 1
        options.append(f"{low // 10**free_digits}[0-9]{{{free_digits}}}")
        low += 10**free_digits
    return options
