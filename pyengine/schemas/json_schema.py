"""The vocabulary of JSON Schema, and walks over a schema's parts."""

import copy
from collections.abc import Iterator
from typing import Any

JsonSchema = dict[str, Any]

KINDS = ("null", "boolean", "integer", "number", "string", "array", "object")
# The keywords that hold other schemas.
ONE_SCHEMA = (
    "items", "contains", "unevaluatedItems", "additionalProperties", "propertyNames",
    "unevaluatedProperties", "not", "if", "then", "else",
)  # fmt: skip
SCHEMA_LISTS = ("prefixItems", "allOf", "anyOf", "oneOf")
NAMED_SCHEMAS = ("properties", "patternProperties", "dependentSchemas")

_KIND_OF_TYPE = dict(zip((type(None), bool, int, float, str, list, dict), KINDS, strict=True))


def kind_of(value: Any) -> str:
    return "integer" if type(value) is float and value.is_integer() else _KIND_OF_TYPE[type(value)]


def choices(schema: JsonSchema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


def subschemas(schema: Any) -> Iterator[JsonSchema]:
    """The schema and every schema within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for keyword in (*ONE_SCHEMA, *SCHEMA_LISTS):
            yield from subschemas(schema.get(keyword))
        for keyword in (*NAMED_SCHEMAS, "$defs"):
            yield from subschemas(list(schema.get(keyword, {}).values()))


def written_in_place(schema: JsonSchema) -> JsonSchema:
    """Many templates follow no `$ref`, so only inner ones that lead to recursion are kept."""
    definitions = schema.pop("$defs", {})
    while ready := [name for name, body in definitions.items() if not _references(body)]:
        bodies = {name: definitions.pop(name) for name in ready}
        _replace_references([schema, *definitions.values()], bodies)
    _replace_references(schema, definitions)
    return schema | {"$defs": definitions} if definitions else schema


def _replace_references(schema: Any, bodies: dict[str, JsonSchema]) -> None:
    for part in _references(schema):
        name = part["$ref"].removeprefix("#/$defs/")
        if name in bodies:
            del part["$ref"]
            whole = copy.deepcopy(bodies[name]) | part
            part.clear()
            part |= whole


def _references(schema: Any) -> list[JsonSchema]:
    return [part for part in subschemas(schema) if "$ref" in part]
