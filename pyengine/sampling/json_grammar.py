"""The grammar of a schema's values in JSON. The notations of tool calls override its spellings."""

import json
from typing import Any

from pyengine.sampling import scalars
from pyengine.sampling.lark import ANY_TEXT, Rules, all_of, either, quoted, repeated
from pyengine.sampling.members import members_rule
from pyengine.schemas.patterns import found_in_json
from pyengine.schemas.schema import Schema
from pyengine.schemas.shapes import Parts, Shape, shapes_of

_ESCAPED_TEXT = r'/([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*/'
_UNESCAPED_TEXT = r'/[^"\\\x00-\x1f\x7f]*/'
_WORDS = {"null": (None,), "boolean": (True, False)}
_MOST_DISTINCT = 500  # each choice takes a place in a row of the parser, which has 2,000


class JsonValues:
    """A method that returns None says that no value fits.

    With no choice of white space a model cannot pad for ever, and more of its tokens are forced.
    Every value is cut into terminals alike, since the lexer is greedy and never backs up.
    """

    separator = '", "'
    assignment = '": "'

    def __init__(self, rules: Rules, schema: Schema, *, unlisted_last: bool = False) -> None:
        """`unlisted_last`: the required keys come before any that the model makes up."""
        self._unlisted_last = unlisted_last
        self.rules = rules
        self.schema = schema
        self._known: dict[frozenset[str], str | None] = {}

    def value(self, parts: Parts) -> str | None:
        """The name of a rule for the values that fit all the parts."""
        parts = [part for part in parts if part not in (True, {})]
        key = frozenset(map(json.dumps, parts))
        if key not in self._known:
            # Named first, as it may be recursive. A rule that nothing fits keeps this body.
            name = self._known[key] = self.rules.rule('"null"')
            options = self.options(shapes_of(self.schema, parts))
            self._known[key] = self.rules.rule(" | ".join(options), name) if options else None
        return self._known[key]

    def options(self, shapes: list[Shape]) -> list[str]:
        values = [value for shape in shapes for value in listed_values(shape)]
        bodies = [self._of_shape(shape) for shape in shapes if not listed_values(shape)]
        return [self.rules.shared(body) for body in bodies if body] + self.literals(values)

    def _of_shape(self, shape: Shape) -> str | None:
        match shape.kind:
            case "string":
                return self.string(shape)
            case "array":
                items = self._items(shape)
                return items and f'"[" {self.rules.rule(items)} "]"'
            case "object":
                members = self.members(shape)
                return members and f'"{{" {self.rules.rule(members)} "}}"'
        return scalars.number(shape)

    def string(self, shape: Shape) -> str | None:
        return scalars.json_string(shape)

    def spellings(self, scalar: Any) -> list[str]:
        return [json.dumps(scalar, ensure_ascii=False)]

    def literals(self, values: list[Any]) -> list[str]:
        """Rules for exactly these values. The scalars share a terminal, as they may be many."""
        compound = [value for value in values if isinstance(value, list | dict)]
        simple = [value for value in values if not isinstance(value, list | dict)]
        texts = [quoted(text) for value in simple for text in self.spellings(value)]
        options = [self.rules.terminal(either(*texts))] if texts else []
        return options + [self.rules.rule(self._compound(value)) for value in compound]

    def _compound(self, value: list[Any] | dict[str, Any]) -> str:
        between = f" {self.separator} "
        if isinstance(value, list):
            return f'"[" {between.join(self.literals([item])[0] for item in value)} "]"'
        members = [self.member(self.key(key), [{"const": item}]) for key, item in value.items()]
        return f'"{{" {between.join(filter(None, members))} "}}"'

    def _items(self, shape: Shape) -> str | None:
        least, most = shape.counts("Items")
        prefix_length = max(map(len, shape.all("prefixItems")), default=0)
        if any(shape.all("uniqueItems")) and not prefix_length and (once := self._distinct(shape)):
            return members_rule(self.rules, self.separator, [], once, [], (least, most))
        # The last of these stands for all the items after the prefix.
        items = [self.value(shape.item(index)) for index in range(prefix_length + 1)]
        if None in items and (most is None or most > items.index(None)):
            most = items.index(None)
        if most is not None and most < least:
            return None
        body = '""'
        if most is None or most > len(items):
            more = None if most is None else most - len(items)
            body = repeated(f"{self.separator} {items[-1]}", least - len(items), more)
        for index, item in reversed(list(enumerate(items[:most]))):
            separator = self.separator if index else ""
            body = self.rules.rule(f"({separator} {item} {body}){'' if index < least else '?'}")
        return body

    def _distinct(self, shape: Shape) -> list[str]:
        """A rule for each value that an item may have, if they are few enough to list."""
        listed = [listed_values(item) for item in shapes_of(self.schema, shape.item(0))]
        values = {json.dumps(value): value for values in listed for value in values}
        if not all(listed) or len(values) > _MOST_DISTINCT:
            return []
        return [self.literals([value])[0] for value in values.values()]

    def members(self, shape: Shape) -> str | None:
        """A rule's body for what lies between an object's braces."""
        names = shapes_of(self.schema, [{"type": ["string"]}, *shape.all("propertyNames")])
        keys = dict.fromkeys(shape.listed() + [key for name in names for key in name.values])
        bodies = {
            key: self.member(self.key(key), shape.member(key)) for key in self.ordered([*keys])
        }
        needed = set(shape.required())
        if not all(bodies[key] for key in needed):
            return None
        required = [body for key, body in bodies.items() if body and key in needed]
        optional = [body for key, body in bodies.items() if body and key not in needed]
        unlisted = self._unlisted(shape, names, [*keys]) if shape.is_open() else []
        counts = shape.counts("Properties")
        return members_rule(
            self.rules, self.separator, required, optional, unlisted, counts, self._unlisted_last
        )

    def _unlisted(self, shape: Shape, names: list[Shape], listed: list[str]) -> list[str]:
        """The members whose keys the model makes up: one for each pattern, and one for the rest."""
        texts = [scalars.bare_string(name) for name in names if name.kind == "string"]
        if not any(texts):
            return []
        limits = [] if ANY_TEXT in texts else [either(*filter(None, texts))]
        matching = {pattern: all_of(found_in_json(pattern)) for pattern in shape.key_patterns()}
        members = [
            self.member(self.any_key([*limits, text], listed), shape.value_parts(None, [pattern]))
            for pattern, text in matching.items()
        ]
        limits += [f"~{text}" for text in matching.values()]
        members.append(self.member(self.any_key(limits, listed), shape.value_parts(None, [])))
        return [member for member in members if member]

    def ordered(self, keys: list[str]) -> list[str]:
        return keys

    def member(self, key: str, parts: Parts) -> str | None:
        value = self.value(parts)
        return value and f"{key} {self.assignment} {value}"

    def key(self, name: str) -> str:
        return quoted(json.dumps(name, ensure_ascii=False))

    def any_key(self, limits: list[str], listed: list[str]) -> str:
        """A terminal for the keys that are not listed, and whose text matches all the `limits`."""
        escaped = [json.dumps(name, ensure_ascii=False)[1:-1] for name in listed]
        text = key_text(_UNESCAPED_TEXT if limits else _ESCAPED_TEXT, limits, escaped)
        return self.rules.terminal(rf'"\"" {text} "\""')


def key_text(characters: str, limits: list[str], listed: list[str]) -> str:
    others = [f"~{either(*map(quoted, listed))}"] if listed else []
    return f"({' & '.join([characters, *limits, *others])})"


def listed_values(shape: Shape) -> tuple[Any, ...]:
    return _WORDS.get(shape.kind, shape.values)
