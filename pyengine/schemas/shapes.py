"""The split of a schema into what a grammar enforces and what only the validator checks.

A schema becomes a choice of shapes, each of one kind of value and without combinators. A keyword
that no shape can express is passed over here, so the shapes may allow more than the schema does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from pyengine.schemas.formats import STRING_PATTERNS
from pyengine.schemas.json_schema import KINDS, JsonSchema, choices, kind_of
from pyengine.schemas.patterns import is_found
from pyengine.schemas.schema import Schema
from pyengine.schemas.time_limit import seconds_left

Parts = list[Any]  # schemas that must all hold
_MOST_COMBINATIONS = 32
_OPEN = {"additionalProperties": True}
_UNLISTED = ("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames")


@dataclass(frozen=True)
class Shape:
    kind: str  # one of KINDS, or "choice" for the `values` alone
    parts: list[JsonSchema]
    values: tuple[Any, ...] = ()

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, what: str) -> tuple[int, int | None]:
        """The least and the most of "Length", "Items" or "Properties"."""
        least = max(map(int, self.all(f"min{what}")), default=0)
        return least, min(map(int, self.all(f"max{what}")), default=None)

    def patterns(self) -> list[str]:
        return [STRING_PATTERNS[name] for name in self.all("format")] + self.all("pattern")

    def item(self, index: int) -> Parts:
        parts = []
        for part in self.parts:
            prefix = part.get("prefixItems", [])
            parts.append(prefix[index] if index < len(prefix) else part.get("items", True))
        return parts

    def required(self) -> list[str]:
        return _distinct(self.all("required"))

    def listed(self) -> list[str]:
        return _distinct(self.all("properties") + self.all("required"))

    def key_patterns(self) -> list[str]:
        return _distinct(self.all("patternProperties"))

    def is_open(self) -> bool:
        """Whether keys may be made up. A list of properties is taken to be complete."""
        described = [inner for named in self.all("properties") for inner in named.values()]
        return (
            all(inner is False for inner in described)
            or any(value is not False for keyword in _UNLISTED for value in self.all(keyword))
            or self.counts("Properties")[0] > len(self.listed())
        )

    def member(self, key: str) -> Parts:
        return self.value_parts(key, [each for each in self.key_patterns() if is_found(each, key)])

    def value_parts(self, key: str | None, patterns: list[str]) -> Parts:
        """What holds for the value of a key that matches these patterns. None is no listed key."""
        parts = []
        for part in self.parts:
            patterned = part.get("patternProperties", {})
            own = [patterned[pattern] for pattern in patterns if pattern in patterned]
            if key in part.get("properties", {}):
                own.append(part["properties"][key])
            parts += own or [part.get("additionalProperties", True)]
        return parts


def shapes_of(schema: Schema, parts: Parts) -> list[Shape]:
    """The shapes of the values for which all the parts hold."""
    shapes = []
    for way in _ways(schema, {"allOf": parts}):
        kinds = _kinds(way)
        if listing := next((part for part in way if "enum" in part or "const" in part), None):
            values = [value for value in choices(listing) if kind_of(value) in kinds]
            if rest := _beyond_choices(way, listing):
                values = [value for value in values if schema.fits(value, rest)]
            shapes += [Shape("choice", way, tuple(values))] if values else []
        else:
            kinds -= {"integer"} if "number" in kinds else set()
            shapes += [Shape(kind, way) for kind in KINDS if kind in kinds]
    return shapes


def _beyond_choices(way: list[JsonSchema], listing: JsonSchema) -> Parts:
    """What may rule out a choice of the right kind. Mostly nothing does."""
    settled = {"type", "$defs", "$ref", "allOf", "anyOf"}
    own = settled | {"const" if "const" in listing else "enum"}
    rest = [
        {
            key: value
            for key, value in part.items()
            if key not in (own if part is listing else settled)
        }
        for part in way
    ]
    return [part for part in rest if part]


def _ways(schema: Schema, part: Any) -> list[list[JsonSchema]]:
    """The ways to satisfy a part. In each, some parts hold, their combinators aside."""
    if isinstance(part, bool):
        return [[]] if part else []
    seconds_left()
    ways: list[list[JsonSchema]] = [[]]
    # Keys are written in the order in which the schema mentions them.
    own_place = "properties" if "properties" in part else next(iter(part), None)
    for keyword in part:
        if keyword == own_place:
            ways = [[*way, part] for way in ways]
        for options in _decisions(schema, part, keyword):
            more = [way for option in options for way in _ways(schema, option)]
            if min(len(ways), len(more)) > 1 and len(ways) * len(more) > _MOST_COMBINATIONS:
                more = [[_OPEN]]  # for the keys that only these options list
            ways = [way + other for way in ways for other in more if _kinds(way + other)]
    return ways


def _decisions(schema: Schema, part: JsonSchema, keyword: str) -> Iterator[list[Any]]:
    """What a combinator asks for: one option of each of these lists."""
    value = part[keyword]
    match keyword:
        case "$ref":
            yield [schema.target(value)]
        case "allOf":
            yield from ([inner] for inner in value)
        case "anyOf":
            yield value
            if "properties" in part and _adds_keys(value, part):
                yield [_OPEN]  # several branches may hold at once
        case "oneOf":
            yield [_without_others(option, value) for option in value]
        case "not":
            yield _opposites(value)
        case "if" if "then" in part or "else" in part:
            otherwise = {"allOf": [{"not": value}, part.get("else", True)]}
            yield [{"allOf": [value, part.get("then", True)]}, otherwise]
        case "dependentRequired" | "dependentSchemas":
            for key, needs in value.items():
                present = {"required": needs} if isinstance(needs, list) else needs
                yield [{"properties": {key: False}}, present]


def _adds_keys(options: list[Any], part: JsonSchema) -> bool:
    listed = [option.get("properties", {}) for option in options if isinstance(option, dict)]
    return not set(_distinct(listed)) <= part["properties"].keys()


def _without_others(option: Any, options: list[Any]) -> Any:
    """A `oneOf` often says that exactly one of some keys is given. The check does the rest."""
    others = [other for other in options if other is not option]
    ruled_out = [other for other in others if isinstance(other, dict) and [*other] == ["required"]]
    return {"allOf": [option, *({"not": other} for other in ruled_out)]}


def _opposites(part: Any) -> list[Any]:
    """Schemas of which one holds for every value that breaks the part."""
    if isinstance(part, bool):
        return [not part]
    if not part.keys() <= {"type", "required", "properties"}:
        return [True]
    options: list[Any] = []
    if "type" in part:
        options.append({"type": [kind for kind in KINDS if kind not in _kinds([part])]})
    for key in part.get("required", []):
        options.append({"type": ["object"], "properties": {key: False}})
    for key, inner in part.get("properties", {}).items():
        options.append({"type": ["object"], "properties": {key: {"not": inner}}, "required": [key]})
    return options


def _kinds(way: list[JsonSchema]) -> set[str]:
    kinds = set(KINDS)
    for part in way:
        allowed = part.get("type", KINDS)
        kinds &= {*allowed, "integer"} if "number" in allowed else set(allowed)
    return kinds


def _distinct(groups: list[Any]) -> list[str]:
    return list(dict.fromkeys(name for group in groups for name in group))
