"""Python's type annotations as JSON Schema, and JSON values as instances of them."""

import dataclasses
import datetime
import enum
import inspect
import json
import re
import types
import typing
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple, get_args, get_origin

from pyengine.text.tools.json_schema import JsonSchema, choices, subschemas, written_in_place

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
_FORMATS: dict[type, tuple[str, Callable[[str], Any]]] = {
    datetime.datetime: ("date-time", lambda text: datetime.datetime.fromisoformat(text.upper())),
    datetime.date: ("date", datetime.date.fromisoformat),
    datetime.time: ("time", lambda text: datetime.time.fromisoformat(text.upper())),
    uuid.UUID: ("uuid", uuid.UUID),
}
_HOW_TO_CONSTRAIN = (
    "annotate with a description or a dict of JSON Schema keywords, or use a pydantic model"
)


class Typed(NamedTuple):
    """A schema, and the function that makes the Python value from JSON that fits it.

    `build` raises TypeError or ValueError for JSON of another shape, which settles a union.
    """

    schema: JsonSchema
    build: Callable[[Any], Any]


def is_annotation(value: Any) -> bool:
    return isinstance(value, type) or get_origin(value) is not None


def translate(annotation: Any) -> Typed:
    translator = _Translator()
    return translator.with_definitions(translator.translate(annotation))


def translate_parameters(function: Callable[..., Any]) -> JsonSchema:
    """The schema of the keywords with which `function` can be called."""
    translator = _Translator()
    by_fields = _is_pydantic(function) or _is_typed_dict(function)  # their signatures say less
    typed = translator.translate(function) if by_fields else translator.call_of(function)
    return written_in_place(translator.with_definitions(typed).schema)


def _expect(value: Any, *kinds: type) -> Any:
    if type(value) not in kinds:
        raise TypeError(f"{value!r:.60} is not of type {kinds[0].__name__}")
    return value


class _Translator:
    """Classes are written in place, as templates cannot show a `$ref`; only recursion uses one."""

    def __init__(self) -> None:
        self._definitions: dict[str, JsonSchema] = {}
        self._names: dict[type, str] = {}
        self._under_way: set[type] = set()
        self._records: dict[type, Typed] = {}

    def with_definitions(self, typed: Typed) -> Typed:
        extra = {"$defs": self._definitions} if self._definitions else {}
        return Typed(typed.schema | extra, typed.build)

    def translate(self, hint: Any) -> Typed:
        origin, arguments = get_origin(hint) or hint, get_args(hint)
        if origin is Annotated:
            return self._annotated(*arguments)
        if origin in (typing.Required, typing.NotRequired):
            return self.translate(arguments[0])
        if origin in (typing.Union, types.UnionType):
            return _union([self.translate(option) for option in arguments])
        if origin is Literal:
            return _one_of(list(arguments), arguments)
        if origin is Any:
            return Typed({}, lambda value: value)
        if origin in _SCALARS:
            kinds = (float, int) if origin is float else (origin,)
            return Typed({"type": _SCALARS[origin]}, lambda value: _expect(value, *kinds))
        if origin in _FORMATS:
            name, read = _FORMATS[origin]
            return Typed({"type": "string", "format": name}, lambda v: read(_expect(v, str)))
        if origin is tuple and arguments and arguments[-1] is not ...:
            return _fixed_tuple([self.translate(item) for item in arguments])
        if origin in (list, tuple, Sequence):
            item = self.translate(arguments[0] if arguments else Any)
            collect = tuple if origin is tuple else list
            schema = {"type": "array", "items": item.schema}
            return Typed(schema, lambda value: collect(map(item.build, _expect(value, list))))
        if origin in (dict, Mapping) and arguments[:1] in ((), (str,)):
            item = self.translate(arguments[1] if arguments else Any)
            schema = {"type": "object", "additionalProperties": item.schema}
            return Typed(schema, lambda v: {k: item.build(x) for k, x in _expect(v, dict).items()})
        return self._class(hint)

    def call_of(self, function: Callable[..., Any]) -> Typed:
        hints = _hints(function)
        required = []
        parameters = inspect.signature(function).parameters
        for name, parameter in parameters.items():
            by_keyword = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
            if name not in hints or not by_keyword:
                raise TypeError(
                    f"the parameter {name!r} of {function.__name__} needs a type annotation, "
                    "and must be one that a keyword can set"
                )
            if type(parameter.default).__name__ == "FieldInfo":
                raise TypeError(
                    f"pydantic's Field cannot be enforced as the default of {name!r} in "
                    f"{function.__name__}: {_HOW_TO_CONSTRAIN}"
                )
            if parameter.default is parameter.empty:
                required.append(name)
        return self._object({name: hints[name] for name in parameters}, required, function)

    def _annotated(self, hint: Any, *notes: Any) -> Typed:
        schema, build = self.translate(hint)
        for note in notes:
            if not isinstance(note, str | Mapping):
                raise TypeError(f"{note!r:.60} cannot be enforced: {_HOW_TO_CONSTRAIN}")
            schema = schema | ({"description": note} if isinstance(note, str) else dict(note))
        return Typed(schema, build)

    def _class(self, cls: Any) -> Typed:
        if isinstance(cls, enum.EnumType):
            members: list[Any] = list(cls)
            return _one_of([member.value for member in members], members)
        if _is_pydantic(cls):
            return self._pydantic(cls)
        if not (dataclasses.is_dataclass(cls) or _is_typed_dict(cls)):
            raise TypeError(
                f"the type {cls!r:.60} has no JSON Schema here; use a dataclass, a pydantic "
                "model, an Enum, a Literal, a list, a dict with str keys, a union or a scalar"
            )
        return self._record(typing.cast(type, cls))

    def _record(self, cls: Any) -> Typed:
        if cls in self._under_way:
            name = self._names.setdefault(cls, f"{_plain_name(cls)}{len(self._names)}")
            return Typed({"$ref": f"#/$defs/{name}"}, lambda v: self._records[cls].build(v))
        self._under_way.add(cls)
        if _is_typed_dict(cls):
            hints = _hints(cls)
            required = [key for key in hints if _required(hints[key], key in cls.__required_keys__)]
            typed = self._object(hints, required, cls)
        else:
            typed = self.call_of(cls)
        self._under_way.remove(cls)
        self._records[cls] = typed
        if cls in self._names:
            self._definitions[self._names[cls]] = typed.schema
        return typed

    def _object(
        self, hints: Mapping[str, Any], required: list[str], make: Callable[..., Any]
    ) -> Typed:
        fields = {name: self.translate(hint) for name, hint in hints.items()}

        def build(value: Any) -> Any:
            if not set(required) <= _expect(value, dict).keys() <= fields.keys():
                raise TypeError(f"{value!r:.60} does not have the fields of {make.__name__}")
            return make(**{name: fields[name].build(item) for name, item in value.items()})

        properties = {name: field.schema for name, field in fields.items()}
        schema = {"type": "object", "properties": properties, "required": required}
        return Typed(schema | {"additionalProperties": False}, build)

    def _pydantic(self, cls: type) -> Typed:
        from pydantic import TypeAdapter  # the caller's own dependency

        adapter: TypeAdapter[Any] = TypeAdapter(cls)
        scope = f"{_plain_name(cls)}{len(self._definitions)}."  # two models may share a name
        schema = adapter.json_schema(ref_template=f"#/$defs/{scope}{{model}}")
        _require_tags(list(subschemas(schema)))
        self._definitions |= {scope + name: s for name, s in schema.pop("$defs", {}).items()}
        return Typed(schema, lambda value: adapter.validate_json(json.dumps(value)))


def _hints(owner: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(owner, include_extras=True)
    except NameError as error:
        raise TypeError(
            f"an annotation of {owner.__name__} cannot be read: {error}. "
            "Define or import it at the top level of that module"
        ) from None


def _is_pydantic(cls: Any) -> bool:
    return hasattr(cls, "__pydantic_core_schema__")


def _is_typed_dict(cls: Any) -> bool:
    return hasattr(cls, "__required_keys__")  # typing.is_typeddict misses typing_extensions' own


def _required(hint: Any, by_default: bool) -> bool:
    """`__required_keys__` overlooks these marks where annotations are strings."""
    origin = get_origin(get_args(hint)[0] if get_origin(hint) is Annotated else hint)
    return origin is typing.Required or (by_default and origin is not typing.NotRequired)


def _plain_name(cls: type) -> str:
    """A `$ref` is a URL, which cannot hold a name such as Page[Item] or Größe."""
    return re.sub(r"\W", "_", cls.__name__, flags=re.ASCII)


def _require_tags(parts: list[JsonSchema]) -> None:
    """pydantic needs a union's tag even if it has a default. With it, no branches overlap."""
    tags = []
    for part in parts:
        match part:
            case {"discriminator": {"propertyName": tag}, "oneOf": _}:
                tags.append(tag)
                part["anyOf"] = part.pop("oneOf")
                del part["discriminator"]  # it names definitions that a tool's schema may lose
    for part in parts:
        for name, field in part.get("properties", {}).items():
            if name in tags and choices(field) and name not in part.get("required", ()):
                part.setdefault("required", []).append(name)


def _one_of(values: list[Any], meanings: Sequence[Any]) -> Typed:
    kinds = {_SCALARS.get(type(value)) for value in values}
    if None in kinds:
        raise TypeError(f"the choices {values!r:.60} are not all strings, numbers or None")
    schema: JsonSchema = {"type": kinds.pop()} if len(kinds) == 1 else {}
    return Typed(schema | {"enum": values}, lambda value: meanings[values.index(value)])


def _union(options: list[Typed]) -> Typed:
    def build(value: Any) -> Any:
        for option in options[:-1]:
            try:
                return option.build(value)
            except (TypeError, ValueError):
                continue
        return options[-1].build(value)

    return Typed({"anyOf": [option.schema for option in options]}, build)


def _fixed_tuple(items: list[Typed]) -> Typed:
    def build(value: Any) -> Any:
        return tuple(item.build(x) for item, x in zip(items, _expect(value, list), strict=True))

    size = {"minItems": len(items), "maxItems": len(items)}
    return Typed({"type": "array", "prefixItems": [item.schema for item in items], **size}, build)
