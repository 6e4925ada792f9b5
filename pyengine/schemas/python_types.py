"""Python's type annotations as JSON Schema, and JSON as instances of them, through pydantic."""

import dataclasses
import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple, NotRequired, Required, get_args, get_origin

from pydantic import Field, GetCoreSchemaHandler, GetPydanticSchema, PydanticUserError, TypeAdapter
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import CoreSchema, core_schema

from pyengine.schemas.json_schema import JsonSchema, choices, subschemas, written_in_place

_ZONE_PATTERNS: dict[Any, str] = {"aware": "(Z|[+-]..:..)$", "naive": "^.{11}[0-9:.]+$"}


class Typed(NamedTuple):
    schema: JsonSchema
    build: Callable[[str], Any]  # the Python value of JSON text that fits the schema


def translate(annotation: Any) -> Typed:
    try:
        adapter: TypeAdapter[Any] = TypeAdapter(_for_pydantic(annotation, {}))
        schema = adapter.json_schema(schema_generator=_PlainSchema)
    except PydanticUserError as error:
        cause = error.message.partition(". ")[0]
        raise TypeError(f"a type cannot be written as JSON Schema: {cause}") from None
    _require_tags(list(subschemas(schema)))
    return Typed(schema, adapter.validate_json)


def parameters_of(function: Callable[..., Any]) -> JsonSchema:
    """The schema of the keywords with which a function or a class can be called."""
    hint = function if _is_pydantic(function) else _record(function, {})
    schema = written_in_place(translate(hint).schema)
    for part in subschemas(schema):
        part.pop("title", None)  # it repeats a name, and would lengthen every prompt
    return schema


class _PlainSchema(GenerateJsonSchema):
    """Spells a schema as people write one, which is what models were trained on."""

    def sort(self, value: JsonSchema, parent_key: str | None = None) -> JsonSchema:
        for part in subschemas(value):
            for keyword in [keyword for keyword in part if keyword != "type"]:
                part[keyword] = part.pop(keyword)  # which leaves `type` first
        return value

    def literal_schema(self, schema: core_schema.LiteralSchema) -> JsonSchema:
        written = super().literal_schema(schema)
        if "const" in written:  # some templates show only `enum`
            written["enum"] = [written.pop("const")]
        return written

    # pydantic leaves the rules below out of its schemas, and would refuse a value that broke them.

    def datetime_schema(self, schema: core_schema.DatetimeSchema) -> JsonSchema:
        pattern = _ZONE_PATTERNS.get(schema.get("tz_constraint"))
        return super().datetime_schema(schema) | ({"pattern": pattern} if pattern else {})

    def url_schema(self, schema: core_schema.UrlSchema) -> JsonSchema:
        return super().url_schema(schema) | _scheme_rule(schema.get("allowed_schemes"))

    def multi_host_url_schema(self, schema: core_schema.MultiHostUrlSchema) -> JsonSchema:
        return super().multi_host_url_schema(schema) | _scheme_rule(schema.get("allowed_schemes"))

    def dict_schema(self, schema: core_schema.DictSchema) -> JsonSchema:
        written = super().dict_schema(schema)
        if "patternProperties" in written:
            written["additionalProperties"] = False
        if schema.get("keys_schema", {}).get("type") == "int":
            written["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        return written


def _scheme_rule(schemes: list[str] | None) -> JsonSchema:
    return {"pattern": f"^({'|'.join(map(re.escape, schemes))})://"} if schemes else {}


def _for_pydantic(hint: Any, enclosing: dict[Any, str]) -> Any:
    """The hint, with the forms replaced that pydantic would ignore or refuse.

    Those are a string or a dict in `Annotated`, wherever it lies, and typing's own TypedDict.
    `enclosing` has the references of the records that the hint lies within.
    """
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin is Annotated:
        return Annotated[_for_pydantic(arguments[0], enclosing), *map(_note, arguments[1:])]
    if origin in (Required, NotRequired):
        return _for_pydantic(arguments[0], enclosing)
    if arguments and origin is not Literal:
        inner = tuple(_for_pydantic(argument, enclosing) for argument in arguments)
        generic: Any = typing.Union if origin is types.UnionType else origin
        rebuilt = hint if inner == arguments else generic[inner]
        if generic is typing.Union and _is_enum_or_text(arguments):
            return Annotated[rebuilt, Field(union_mode="left_to_right")]  # else `str` always wins
        return rebuilt
    if (dataclasses.is_dataclass(hint) or _is_typed_dict(hint)) and not _is_pydantic(hint):
        return _record(hint, enclosing)
    aliased = getattr(hint, "__value__", None) or getattr(hint, "__supertype__", None)
    if aliased is not None and hint not in enclosing:  # a `type` statement, or a NewType
        replaced = _for_pydantic(aliased, enclosing | {hint: ""})
        return hint if replaced == aliased else replaced
    return hint


def _note(note: Any) -> Any:
    if isinstance(note, str):
        return Field(description=note)
    if isinstance(note, Mapping):
        return GetPydanticSchema(
            get_pydantic_json_schema=lambda core, write: {**write(core), **note}
        )
    return note


def _is_enum_or_text(options: tuple[Any, ...]) -> bool:
    others = [option for option in options if option not in (str, types.NoneType)]
    return str in options and {type(option) for option in others} == {enum.EnumType}


def _is_pydantic(hint: Any) -> bool:
    return hasattr(hint, "__pydantic_core_schema__")


def _is_typed_dict(hint: Any) -> bool:
    return hasattr(hint, "__required_keys__")  # typing.is_typeddict misses typing_extensions' own


def _record(make: Any, enclosing: dict[Any, str]) -> type:
    """A stand-in for pydantic: an object whose keys are given to `make` as keywords."""

    class Record:
        @classmethod
        def __get_pydantic_core_schema__(cls, _: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
            if make in enclosing:
                return core_schema.definition_reference_schema(enclosing[make])
            reference = f"{make.__name__}:{id(cls)}"
            fields = {}
            for name, (hint, required) in _fields(make).items():
                value = handler.generate_schema(_for_pydantic(hint, enclosing | {make: reference}))
                fields[name] = core_schema.typed_dict_field(value, required=required)
            keywords = core_schema.typed_dict_schema(fields, extra_behavior="forbid")
            return core_schema.no_info_after_validator_function(
                lambda given: make(**given), keywords, ref=reference
            )

    return Record


def _fields(make: Any) -> dict[str, tuple[Any, bool]]:
    """The hint of each keyword, and whether it is required."""
    try:
        hints = typing.get_type_hints(make, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"an annotation of {make.__name__} cannot be read: {error}. "
            "Define or import it at the top level of that module"
        ) from None
    if _is_typed_dict(make):
        return {key: (hint, _is_required(make, key, hint)) for key, hint in hints.items()}
    fields = {}
    for name, parameter in inspect.signature(make).parameters.items():
        by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not by_keyword:
            raise TypeError(
                f"the parameter {name!r} of {make.__name__} needs a type annotation, "
                "and must be one that a keyword can set"
            )
        if isinstance(parameter.default, FieldInfo):
            raise TypeError(
                f"pydantic's Field cannot be the default of {name!r} in {make.__name__}, "
                "which would receive it as the value; put it in Annotated"
            )
        fields[name] = (hints[name], parameter.default is parameter.empty)
    return fields


def _is_required(typed_dict: Any, key: str, hint: Any) -> bool:
    """`__required_keys__` overlooks these marks where annotations are strings."""
    mark = get_origin(get_args(hint)[0] if get_origin(hint) is Annotated else hint)
    return mark is Required or (key in typed_dict.__required_keys__ and mark is not NotRequired)


def _require_tags(parts: list[JsonSchema]) -> None:
    """pydantic needs a union's tag even if it has a default. With it, no branches overlap."""
    tags = []
    for part in parts:
        match part:
            case {"discriminator": {"propertyName": tag}, "oneOf": _}:
                tags.append(tag)
                part["anyOf"] = part.pop("oneOf")
                del part["discriminator"]  # it names definitions that are then written in place
    for part in parts:
        for name, field in part.get("properties", {}).items():
            if name in tags and choices(field) and name not in part.get("required", ()):
                part.setdefault("required", []).append(name)
