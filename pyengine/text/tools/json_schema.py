"""Reading a JSON Schema: its keywords, its parts, and the strings that need no quoting."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

JsonSchema = dict[str, Any]

# These say nothing about which values are valid.
ANNOTATIONS = frozenset([
    "title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly",
    "discriminator", "$comment", "$schema", "$id", "$anchor", "$defs", "definitions",
])  # fmt: skip
_NAMED_PARTS = ("properties", "patternProperties", "$defs", "definitions")
_PARTS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf")


def keywords(schema: Mapping[str, Any]) -> set[str]:
    """Those that restrict the value. Names in "x-" are by custom a vendor's notes."""
    return {key for key in schema if key not in ANNOTATIONS and not key.startswith("x-")}


def subschemas(schema: Any) -> Iterator[JsonSchema]:
    """The schema and every schema within it."""
    if isinstance(schema, list):
        for item in schema:
            yield from subschemas(item)
    elif isinstance(schema, dict):
        yield schema
        for key in _PARTS:
            yield from subschemas(schema.get(key))
        for key in _NAMED_PARTS:
            if isinstance(named := schema.get(key), dict):
                yield from subschemas(list(named.values()))


def resolved(schema: Any, root: JsonSchema) -> Any:
    """What a bare reference to one of the root's definitions stands for; else the schema."""
    if isinstance(schema, dict) and keywords(schema) == {"$ref"}:
        match str(schema["$ref"]).split("/"):
            case ["#"]:
                return root
            case ["#", "$defs" | "definitions" as table, name]:
                return root.get(table, {}).get(name, schema)
    return schema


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


def alternatives(schema: Any, root: JsonSchema) -> list[Any]:
    """The branches of a plain `anyOf` or of a list of types; else the schema alone."""
    schema = resolved(schema, root)
    if isinstance(schema, dict) and keywords(schema) == {"anyOf"}:
        return [resolved(branch, root) for branch in schema["anyOf"]]
    kinds = schema.get("type") if isinstance(schema, dict) and not choices(schema) else None
    if isinstance(kinds, list | tuple):
        return [schema | {"type": kind} for kind in kinds]
    return [schema]


def is_plain_string(schema: Any) -> bool:
    """Whether it is a string whose rules are easily stated for its text without JSON's escapes."""
    if not isinstance(schema, dict):
        return False
    rules = keywords(schema) - {"type"}
    if rules in ({"enum"}, {"const"}):
        kinds = schema.get("type", "string")
        allowed = "string" in (kinds if isinstance(kinds, list | tuple) else [kinds])
        return allowed and all(isinstance(choice, str) for choice in choices(schema))
    return schema.get("type") == "string" and rules <= {"minLength", "maxLength", "pattern"}


def is_type(schema: Any, name: str) -> bool:
    return isinstance(schema, dict) and schema.get("type") == name


def choices(schema: JsonSchema) -> list[Any]:
    return [schema["const"]] if "const" in schema else list(schema.get("enum", ()))


class BareString(NamedTuple):
    schema: JsonSchema
    nulls: list[str]  # the texts that mean null


def bare_string(schema: Any, root: JsonSchema) -> BareString | None:
    """The string that a value must be, or null, so that it can be written without quotes."""
    branches = alternatives(schema, root)
    others = [branch for branch in branches if not is_type(branch, "null")]
    if len(others) == 1 and is_plain_string(others[0]):
        words = ["null", "None"] if len(branches) > 1 else []
        nulls = [word for word in words if word not in choices(others[0])]
        return BareString(others[0], nulls)
    return None
