"""One spelling for every dialect of JSON Schema, so that the code after it knows only one.

The standard form is draft 2020-12 without annotations. Each `$ref` is "#/$defs/" and a number.
"""

from typing import Any
from urllib.parse import urldefrag

from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT201909, specification_with

from pyengine.schemas.formats import INTEGER_RANGES, STRING_PATTERNS
from pyengine.schemas.json_schema import (
    KINDS,
    NAMED_SCHEMAS,
    ONE_SCHEMA,
    SCHEMA_LISTS,
    JsonSchema,
)
from pyengine.schemas.patterns import standard_pattern
from pyengine.schemas.time_limit import seconds_left

_COUNTS = {
    f"{end}{what}"
    for end in ("min", "max")
    for what in ("Length", "Items", "Properties", "Contains")
}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
# Definitions of tools are often written by hand, with Python's names.
_KIND_NAMES = {
    "str": "string", "int": "integer", "float": "number", "bool": "boolean", "list": "array",
    "tuple": "array", "dict": "object",
}  # fmt: skip


def standard_form(schema: JsonSchema, from_python: bool) -> JsonSchema:
    """Raises ValueError for a schema that is not sound, or that refers to another document."""
    return _Converter(schema, from_python).converted()


class _Converter:
    def __init__(self, root: JsonSchema, from_python: bool) -> None:
        self._root = root
        self._from_python = from_python
        # This draft has a place for both the old and the new spellings.
        self._draft = specification_with(str(root.get("$schema")), default=DRAFT201909)
        self._numbers: dict[int, str] = {}  # by the id of a reference's target
        self._pending: list[tuple[str, Any]] = []

    def converted(self) -> JsonSchema:
        try:
            resolver = Registry().resolver_with_root(self._draft.create_resource(self._root))
            root: JsonSchema = self._schema(self._root, resolver)
            definitions = {}
            while self._pending:
                number, target = self._pending.pop()
                definitions[number] = self._schema(target.contents, target.resolver)
        except (AttributeError, TypeError) as error:  # `referencing` trusts the schema's form
            raise ValueError(f"the schema's $id, $ref or $defs is malformed: {error}") from None
        return root | {"$defs": definitions}

    def _schema(self, given: Any, resolver: Any) -> Any:
        if isinstance(given, bool):
            return given
        if not isinstance(given, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {given!r:.60}")
        seconds_left()
        if "$dynamicRef" in given or "$recursiveRef" in given:
            self._check_is_static(given)
        schema = {}
        for keyword, value in _respelled(given).items():
            if keyword in ONE_SCHEMA:
                schema[keyword] = self._inner(value, resolver)
            elif keyword in SCHEMA_LISTS:
                _expect(keyword, value, isinstance(value, list), "a list of schemas")
                schema[keyword] = [self._inner(each, resolver) for each in value]
            elif keyword in NAMED_SCHEMAS:
                _expect(keyword, value, isinstance(value, dict), "an object of schemas")
                schema[keyword] = {key: self._inner(each, resolver) for key, each in value.items()}
            elif keyword == "$ref":
                schema[keyword] = self._reference(value, resolver)
            elif _is_assertion(keyword, value):
                schema[keyword] = value
        self._restate_texts(schema)
        return {"anyOf": [schema, {"type": ["null"]}]} if given.get("nullable") is True else schema

    def _inner(self, given: Any, resolver: Any) -> Any:
        if isinstance(given, dict):
            resolver = resolver.in_subresource(self._draft.create_resource(given))
        return self._schema(given, resolver)

    def _check_is_static(self, given: JsonSchema) -> None:
        """A dynamic reference is a plain one unless there are several anchors to choose from."""
        anchor = urldefrag(str(given.get("$dynamicRef"))).fragment
        text = repr(self._root)
        if text.count(f"'$dynamicAnchor': {anchor!r}") + text.count("'$recursiveAnchor'") > 1:
            raise ValueError("the schema's $dynamicRef has several possible targets; use $ref")

    def _reference(self, reference: Any, resolver: Any) -> str:
        try:
            target = resolver.lookup(reference)
        except Unresolvable:
            raise ValueError(
                f"the schema's $ref {reference!r:.80} leads to nothing within the schema, "
                "and no other document is fetched"
            ) from None
        if id(target.contents) not in self._numbers:
            number = self._numbers[id(target.contents)] = str(len(self._numbers))
            self._pending.append((number, target))
        return f"#/$defs/{self._numbers[id(target.contents)]}"

    def _restate_texts(self, schema: JsonSchema) -> None:
        if "pattern" in schema:
            schema["pattern"] = standard_pattern(schema["pattern"], self._from_python)
        named: JsonSchema = {}
        for pattern, inner in schema.pop("patternProperties", {}).items():
            pattern = standard_pattern(pattern, self._from_python)
            named[pattern] = {"allOf": [named[pattern], inner]} if pattern in named else inner
        if named:
            schema["patternProperties"] = named
        # zod calls its times by these names too, though its patterns may allow no zone.
        says_how_it_ends = schema.get("pattern", "").endswith(r"\Z")
        if schema.get("format") in ("time", "date-time") and (
            self._from_python or says_how_it_ends
        ):
            schema["format"] = f"lax {schema['format']}"
        if "enum" in schema or "const" in schema:
            schema.pop("format", None)


def _respelled(given: JsonSchema) -> JsonSchema:
    """The words of older drafts, of OpenAPI and of Gemini's API, in those of draft 2020-12."""
    # Go writes null for what is unset, and PHP an empty list for an empty object.
    schema = {
        keyword: value
        for keyword, value in given.items()
        if keyword == "const" or (value is not None and (value != [] or keyword == "enum"))
    }
    also: list[Any] = [{"$ref": schema[k]} for k in ("$dynamicRef", "$recursiveRef") if k in schema]
    if "type" in schema:
        schema["type"] = _kinds(schema["type"])
    # Gemini's API writes counts, and the choices of an integer, as strings.
    schema |= {keyword: _from_digits(schema[keyword]) for keyword in _COUNTS if keyword in schema}
    if schema.get("format") == "enum" and schema.get("type") == ["integer"] and "enum" in schema:
        schema["enum"] = list(map(_from_digits, schema["enum"]))
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema["additionalItems"]
    for exclusive, bound in ("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum"):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("required"), bool):
        del schema["required"]  # it is read with the object that has this property
    if isinstance(properties := schema.get("properties"), dict):
        for name, inner in properties.items():
            if isinstance(inner, dict) and inner.get("required") is True:
                also.append({"required": [name]})
    if isinstance(dependencies := schema.get("dependencies"), dict):
        for name, needs in dependencies.items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            also.append({keyword: {name: needs}})
    if limits := INTEGER_RANGES.get(str(schema.get("format"))):
        also.append({"minimum": limits[0], "maximum": limits[1]})
    if also and isinstance(schema.setdefault("allOf", []), list):
        schema["allOf"] = schema["allOf"] + also
    return schema


def _from_digits(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.removeprefix("-").isdecimal() else value


def _kinds(given: Any) -> list[str]:
    names = [str(name).lower() for name in (given if isinstance(given, list) else [given])]
    kinds = list(KINDS) if "any" in names else [_KIND_NAMES.get(name, name) for name in names]
    _expect("type", given, set(kinds) <= set(KINDS), f"any of {', '.join(KINDS)}")
    return kinds


def _is_assertion(keyword: str, value: Any) -> bool:
    """Whether the keyword restricts a value. Raises ValueError if it is of the wrong form."""
    is_number = type(value) in (int, float)
    if keyword in _COUNTS:
        _expect(keyword, value, is_number and value >= 0 and value % 1 == 0, "a count")
    elif keyword in _BOUNDS:
        _expect(keyword, value, is_number, "a number")
    elif keyword == "multipleOf":
        _expect(keyword, value, is_number and value > 0, "a positive number")
    elif keyword == "required":
        _expect(keyword, value, _is_names(value), "a list of names")
    elif keyword == "dependentRequired":
        is_sound = isinstance(value, dict) and all(map(_is_names, value.values()))
        _expect(keyword, value, is_sound, "an object of lists of names")
    elif keyword == "enum":
        _expect(keyword, value, isinstance(value, list), "a list")
    elif keyword == "pattern":
        _expect(keyword, value, isinstance(value, str), "a string")
    elif keyword == "format":
        return str(value) in STRING_PATTERNS
    else:
        return keyword in ("type", "const", "uniqueItems")
    return True


def _is_names(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(name, str) for name in value)


def _expect(keyword: str, value: Any, is_sound: bool, what: str) -> None:
    if not is_sound:
        raise ValueError(f"the schema keyword {keyword!r} takes {what}, not {value!r:.60}")
