"""The forms that `schema=` takes: each becomes a grammar and a way to parse the reply."""

import re
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple, get_origin

from pyengine.errors import InvalidReplyError
from pyengine.sampling.json_grammar import JsonValues
from pyengine.sampling.lark import Rules, all_of, quoted
from pyengine.sampling.options import Grammar
from pyengine.schemas.patterns import whole_match
from pyengine.schemas.schema import DECODER, Schema, compiling, schema_of

_WRAPPER = {"name", "description", "strict", "schema"}


class Form(NamedTuple):
    lark: str
    parse: Callable[[str], Any]


def form_of(schema: Any) -> Form:
    if isinstance(schema, Mapping):
        # As a schema, OpenAI's wrapper would be all annotations, and so allow any value.
        is_wrapper = schema.keys() <= _WRAPPER and isinstance(schema.get("schema"), Mapping)
        return _json_form(schema_of(schema["schema"] if is_wrapper else schema))
    if isinstance(schema, type) or get_origin(schema):
        return _typed_form(schema)
    if isinstance(schema, re.Pattern):
        return Form(
            f"start: MATCH\nMATCH: {all_of(whole_match(schema))}", partial(_matched, schema)
        )
    if isinstance(schema, Grammar):
        return Form(_lark_of(schema), str)
    if not schema or not all(isinstance(choice, str) and choice for choice in schema):
        raise ValueError(f"schema's choices must be one or more strings, not {schema!r:.80}")
    return Form(f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, schema))}", str)


@lru_cache(maxsize=16)
def _json_form(schema: Schema) -> Form:
    rules = Rules()
    with compiling():
        # The model has not seen the schema. Free to invent keys, it might never hit a required one.
        start = JsonValues(rules, schema, unlisted_last=True).value([schema.root])
    if start is None:
        raise ValueError("no value fits the schema: its keywords contradict each other")

    def parse(text: str) -> Any:
        value = DECODER.decode(text)
        schema.check(value, "the reply")
        return value

    return Form(rules.lark(start), parse)


def _typed_form(annotation: Any) -> Form:
    from pyengine.schemas.python_types import translate

    typed = translate(annotation)
    form = _json_form(schema_of(typed.schema, from_python=True))

    def parse(text: str) -> Any:
        form.parse(text)
        return typed.build(text)

    return Form(form.lark, parse)


def _matched(pattern: re.Pattern[str], text: str) -> str:
    if not pattern.fullmatch(text):
        raise InvalidReplyError(
            f"the reply {text!r:.80} does not match the schema's pattern {pattern.pattern!r:.80}"
        )
    return text


@lru_cache(maxsize=16)
def _lark_of(grammar: Grammar) -> str:
    from llguidance.gbnf_to_lark import any_to_lark

    try:
        return any_to_lark(grammar.text.removeprefix("\ufeff").replace("\r\n", "\n"))
    except Exception as error:  # its GBNF reader raises nothing more particular
        raise ValueError(f"schema's grammar is neither Lark nor GBNF: {error}") from None
