"""The notations in which families of models write a call's arguments, where that is not JSON."""

import re
from typing import Any

from pyengine.sampling import scalars
from pyengine.sampling.json_grammar import JsonValues, key_text, listed_values
from pyengine.sampling.lark import ANY_TEXT, Rules, either, quoted
from pyengine.schemas.schema import Schema
from pyengine.schemas.shapes import Parts, Shape, shapes_of
from pyengine.text.tools.call_reader import KEY, SINGLE_QUOTED, XML_CLOSER
from pyengine.text.tools.syntaxes import Syntax

_BARE_KEY = r"/[\p{L}\p{N}_.$-]+/"  # KEY, in llguidance's dialect


def arguments_rule(rules: Rules, syntax: Syntax, schema: Schema) -> str | None:
    """The name of a rule for a call's arguments, or None if none fit the schema."""
    parts = [schema.root, {"type": ["object"]}]
    if syntax.notation == "json":
        return JsonValues(rules, schema).value(parts)
    if syntax.notation == "gemma":
        return _GemmaValues(rules, schema, syntax.quote).value(parts)
    writer = (_XmlArguments if syntax.notation == "xml" else _PythonArguments)(rules, schema)
    shapes = []
    for shape in shapes_of(schema, parts):
        shapes += [_shape_of_object(value) for value in shape.values] or [shape]
    options = [rules.rule(body) for body in map(writer.members, shapes) if body]
    return rules.rule(either(*options)) if options else None


def _shape_of_object(value: dict[str, Any]) -> Shape:
    properties = {key: {"const": item} for key, item in value.items()}
    part = {"properties": properties, "required": [*value], "additionalProperties": False}
    return Shape("object", [part])


class _WithPythonWords(JsonValues):
    """Templates print some values with Jinja, so models have learnt True, False and None too."""

    def spellings(self, scalar: Any) -> list[str]:
        is_word = scalar is None or isinstance(scalar, bool)
        return super().spellings(scalar) + ([str(scalar)] if is_word else [])


class _BareKeys(_WithPythonWords):
    def key(self, name: str) -> str:
        return quoted(name) if re.fullmatch(KEY, name) else super().key(name)

    def any_key(self, limits: list[str], listed: list[str]) -> str:
        bare = self.rules.terminal(key_text(_BARE_KEY, limits, listed))
        return self.rules.rule(either(bare, super().any_key(limits, listed)))


class _PythonValues(_WithPythonWords):
    """JSON, in which a string may also have single quotes, as LFM2.5 writes them."""

    def string(self, shape: Shape) -> str | None:
        double = super().string(shape)
        text = scalars.bare_string(shape)
        if double is None:
            return None
        single = f"/{SINGLE_QUOTED}/" if text == ANY_TEXT else rf""""'" ({text} & /[^'\\]*/) "'" """
        return either(self.rules.shared(double), self.rules.terminal(single))

    def spellings(self, scalar: Any) -> list[str]:
        is_plain = isinstance(scalar, str) and not re.search(r"['\\]", scalar)
        return super().spellings(scalar) + ([f"'{scalar}'"] if is_plain else [])


class _PythonArguments(_BareKeys):
    """`a="x", b=[1]`"""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        super().__init__(rules, schema)
        self._values = _PythonValues(rules, schema)

    def member(self, key: str, parts: Parts) -> str | None:
        value = self._values.value(parts)
        return value and f'{key} "=" {value}'


class _XmlArguments(JsonValues):
    """`<parameter=a>x</parameter>`, on three lines. A string is bare, and the rest is JSON."""

    separator = ""

    def __init__(self, rules: Rules, schema: Schema) -> None:
        super().__init__(rules, schema)
        self._values = _WithPythonWords(rules, schema)

    def key(self, name: str) -> str:
        return quoted(f"<parameter={name}>\n")

    def any_key(self, limits: list[str], listed: list[str]) -> str:
        name = key_text(r"/[^<>\n]+/", limits, listed)
        return self.rules.terminal(rf'"<parameter=" {name} ">\n"')

    def member(self, key: str, parts: Parts) -> str | None:
        shapes = shapes_of(self.schema, parts)
        has_brackets = any(shape.kind in ("array", "object") for shape in shapes)
        texts: list[str | None] = []
        others = []
        for shape in shapes:
            if shape.kind == "string":
                text = scalars.bare_string(shape)
                if has_brackets and text not in (None, ANY_TEXT):
                    # The lexer would follow the text past a bracket, and could not come back.
                    text = rf"({text} & ~/[\[{{](?s:.*)/)"
                texts.append(text)
            elif values := listed_values(shape):
                texts += [quoted(text) for value in values for text in self._bare(value)]
            else:
                others.append(shape)
        options = [f"{body} {quoted(XML_CLOSER)}" for body in self._values.options(others)]
        if any(texts):
            options.append(self.rules.value_until(either(*filter(None, texts)), XML_CLOSER))
        return f'{key} {self.rules.rule(either(*options))} "\\n"' if options else None

    def _bare(self, value: Any) -> list[str]:
        return [value] if isinstance(value, str) else self._values.spellings(value)


class _GemmaValues(_BareKeys):
    """`{a:QxQ,b:[1]}`, where Q is the syntax's quote."""

    separator = '","'
    assignment = '":"'

    def __init__(self, rules: Rules, schema: Schema, quote: str) -> None:
        super().__init__(rules, schema)
        self._quote = quote

    def ordered(self, keys: list[str]) -> list[str]:
        return sorted(keys, key=str.lower)  # as the template does, so as the model has learnt

    def string(self, shape: Shape) -> str | None:
        text = scalars.bare_string(shape)
        return text and self._in_quotes(text)

    def literals(self, values: list[Any]) -> list[str]:
        texts = [quoted(value) for value in values if isinstance(value, str)]
        options = super().literals([value for value in values if not isinstance(value, str)])
        return options + ([self.rules.rule(self._in_quotes(either(*texts)))] if texts else [])

    def _in_quotes(self, text: str) -> str:
        return f"{self.rules.literal(self._quote)} {self.rules.value_until(text, self._quote)}"
