"""Checking a value against a schema in standard form, with the `jsonschema` package."""

import copy
import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

from jsonschema import Draft202012Validator, ValidationError, validators
from jsonschema.exceptions import best_match
from referencing import Registry

from pyengine.schemas.formats import STRING_PATTERNS
from pyengine.schemas.json_schema import JsonSchema, subschemas
from pyengine.schemas.patterns import is_found
from pyengine.schemas.time_limit import seconds_left

_Errors = Iterator[ValidationError]


def first_error(schema: JsonSchema, value: Any) -> ValidationError | None:
    """Raises TimeoutError past the time limit."""
    validator = _Validator(_with_keys_matched(schema, value), registry=Registry())
    error = next(validator.iter_errors(value), None)
    return best_match([error]) if error else None


def _pattern(validator: Any, pattern: str, value: Any, schema: JsonSchema) -> _Errors:
    if isinstance(value, str) and not is_found(pattern, value):
        yield ValidationError(f"{value!r:.80} does not match {pattern!r}")


def _format(validator: Any, name: str, value: Any, schema: JsonSchema) -> _Errors:
    if isinstance(value, str) and not is_found(STRING_PATTERNS[name], value):
        yield ValidationError(f"{value!r:.80} is no {name}")


def _multiple_of(validator: Any, step: float, value: Any, schema: JsonSchema) -> _Errors:
    """In decimal, as it was written: in binary, 19.99 is no multiple of 0.01."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _reference(validator: Any, reference: str, value: Any, schema: JsonSchema) -> _Errors:
    seconds_left()  # forty definitions that each name the next twice would never end
    yield from Draft202012Validator.VALIDATORS["$ref"](validator, reference, value, schema)


_Validator = validators.extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {"pattern": _pattern, "format": _format, "multipleOf": _multiple_of, "$ref": _reference},
)


def _with_keys_matched(schema: JsonSchema, value: Any) -> JsonSchema:
    """A copy in which each pattern for keys is just a list of the value's keys that match it.

    Three of jsonschema's keywords give those patterns to `re`, which has no time limit.
    """
    if not any("patternProperties" in part for part in subschemas(schema)):
        return schema
    keys = set(_keys(value))
    schema = copy.deepcopy(schema)
    patterned = {id(part): part for part in subschemas(schema) if "patternProperties" in part}
    for part in patterned.values():
        matched = {}
        for number, (pattern, inner) in enumerate(part["patternProperties"].items()):
            listed = "|".join(re.escape(key) + r"\Z" for key in keys if is_found(pattern, key))
            matched[f"(?#{number})^(?:{listed or '(?!)'})"] = inner
        part["patternProperties"] = matched
    return schema


def _keys(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _keys(item)
