import copy
import datetime
import enum
import json
import re
import typing
from dataclasses import dataclass, field
from typing import Annotated, Literal, NotRequired, TypedDict

import jsonschema
import numpy as np
import pydantic
import pytest
import typing_extensions
from support import real
from support.grammars import VOCABULARY_SIZE, accepts, random_reply, tool_tokenizer
from support.schemas import DIGIT, SCHEMAS, record, text

from pyengine.sampling import Grammar, Grammars
from pyengine.text import load_tokenizer
from pyengine.text.prompt import Reasoning


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def constrain(tokenizer):
    return Grammars(tokenizer, VOCABULARY_SIZE).constraint


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_walk_through_a_schema_is_valid(name, constrain, tokenizer):
    schema = copy.deepcopy(SCHEMAS[name])
    walks = [random_reply(constrain(schema), tokenizer, seed, [" ", "\n"]) for seed in range(8)]
    finished = [tokenizer.decode(tokens) for tokens in walks if tokens is not None]
    assert len(finished) > 4 and schema == SCHEMAS[name]
    for reply in finished:
        jsonschema.validate(json.loads(reply), schema, format_checker=jsonschema.FormatChecker())


@pytest.mark.parametrize(
    ("schema", "named"),
    [
        ({"type": "object", "required": "a"}, "required"),
        ({"type": "strnig"}, "strnig"),
        (text(maxLength="three"), "maxLength"),
        (record(a=3), "must be an object"),
        ({"$ref": "other.json"}, "other.json"),
        ({"$ref": "#"}, "itself"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "no value fits"),
        ({"type": "integer", "enum": ["1"]}, "no value fits"),
        ({"const": {1, 2}}, "not JSON"),
        (Grammar("start: missing"), "missing"),
        (Grammar("root ::= ("), "GBNF"),
        ([], "choices"),
        ([1, 2], "choices"),
        (memoryview, "memoryview"),
    ],
    ids=str,
)
def test_an_unsound_schema_is_refused_by_name(schema, named, constrain):
    with pytest.raises((TypeError, ValueError), match=named) as refusal:
        constrain(schema)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (re.compile(r"\d{2}/\d{2}"), ["12/31"], ["12/3", "12/311"]),
        (re.compile(r"^a.b$", re.I | re.S), ["A\nb"], ["ab"]),
        (["yes", "yes, but", 'né "x"'], ["yes", "yes, but", 'né "x"'], ["yes,", ""]),
        (Grammar(r"start: /\w\d/"), ["é१"], ["-1"]),
        (Grammar('start: "(" start* ")"'), ["(()())"], ["(()"]),
        (Grammar('\ufeffroot ::= d ("+" d)*\r\nd ::= [0-9]\r\n'), ["1+2"], ["1+"]),
        (record(a=DIGIT), ['{"a": 1}'], ['{"a":  1}', '{"a": 1, "b": 2}', '{"a": 1} ']),
        (
            record(a=DIGIT) | {"additionalProperties": True},
            ['{"a": 1, "b": 2}'],
            ["{}", r'{"a": 1, "\u0061": "x"}'],
        ),
        (
            text(format="date"),
            ['"2024-02-29"', '"2000-02-29"', '"0001-12-31"', '"2023-02-28"'],
            ['"2023-02-29"', '"1900-02-29"', '"0000-01-01"', '"2023-04-31"'],
        ),
        (text(format="date-time"), ['"2024-02-29T23:59:59Z"'], ['"2024-02-29T23:59:60Z"']),
        (text(pattern=r'^[^"\\]+$'), ['"a"', r'"\n"'], [r'"\""', r'"\\"']),
        (text(pattern=r"^(a\x01|b|\xe9)$"), ['"b"', '"é"'], ['"a"']),
        (text(pattern=r"^\[[^[\]]\]$"), ['"[a]"'], ['"[[]"', '"[]]"']),
        (
            {"type": "object", "patternProperties": {'^[^"]$': {}}, "additionalProperties": False},
            ['{"a": 1}'],
            [r'{"\"": 1}'],
        ),
        (re.compile(r"[a[][b]"), ["[b", "ab"], ["a", "b"]),
        (re.compile(r"a\sb", re.ASCII), ["a b"], ["a\xa0b"]),
        (DIGIT | {"x-guidance": {"lenient": True}, "x-note": 1}, ["1"], ["10"]),
    ],
    ids=str,
)
def test_each_form_allows_exactly_its_language(schema, good, bad, constrain, tokenizer):
    assert [reply for reply in good + bad if accepts(constrain(schema), tokenizer, reply)] == good


@pytest.mark.parametrize(("low", "high"), [(0, 0.5), (-1.5, -1), (-0.1, 0), (0.1, 0.15), (0, 10)])
def test_no_reply_is_parsed_as_an_exclusive_bound(low, high, constrain, tokenizer):
    schema = {"type": "number", "exclusiveMinimum": low, "exclusiveMaximum": high}
    replies = ["-0", "-0.0", *map(str, [low, high, low + 1e-3, high - 1e-3])]
    allowed = [reply for reply in replies if accepts(constrain(schema), tokenizer, reply)]
    assert allowed == [reply for reply in replies if low < float(reply) < high]


class Size(enum.Enum):
    SMALL = "s"
    LARGE = "l"


class Maker(pydantic.BaseModel):
    founded: int = pydantic.Field(ge=1900, le=1999)
    parent: "Maker | None" = None


class Extras(TypedDict):
    gift: bool
    note: NotRequired[str]


@dataclass
class Order:
    size: Size
    due: datetime.date | Literal["never"]
    count: Annotated[int, "How many", {"minimum": 1}]
    place: tuple[float, float]
    maker: Maker | None = None
    extras: Extras | None = None
    prices: dict[str, float] = field(default_factory=dict)
    parts: list["Order"] = field(default_factory=list)


def test_a_dataclass_is_built_with_its_nested_types(constrain, tokenizer):
    part = {"size": "l", "due": "never", "count": 1, "place": [0, 0.5]}
    whole = part | {"due": "2031-02-03", "maker": {"founded": 1950, "parent": {"founded": 1900}}}
    whole |= {"extras": {"gift": True}, "prices": {"a": 1.5}, "parts": [part]}
    assert accepts(constrain(Order), tokenizer, json.dumps(whole))
    assert constrain(Order).grammar.parse(json.dumps(whole)) == Order(
        Size.LARGE,
        datetime.date(2031, 2, 3),
        1,
        (0, 0.5),
        Maker(founded=1950, parent=Maker(founded=1900)),
        {"gift": True},
        {"a": 1.5},
        [Order(Size.LARGE, "never", 1, (0, 0.5))],
    )
    for change in {"count": 0}, {"size": "m"}, {"parts": [part | {"maker": {"founded": 2000}}]}:
        assert not accepts(constrain(Order), tokenizer, json.dumps(whole | change))


@pytest.mark.parametrize("cls", [Maker, Order])
def test_every_walk_through_a_class_parses(cls, constrain, tokenizer):
    for seed in range(10):
        constraint = constrain(cls)
        reply = tokenizer.decode(random_reply(constraint, tokenizer, seed, limit=5000))
        assert isinstance(constraint.grammar.parse(reply), cls)


@pytest.mark.parametrize("base", [TypedDict, typing_extensions.TypedDict])
def test_a_typed_dict_with_quoted_annotations_keeps_its_marks(base, constrain, tokenizer):
    class Lax(base, total=False):
        a: "Annotated[typing.Required[int], 'Some']"
        b: "int"

    class Full(base):
        a: "int"
        b: "NotRequired[int]"

    for cls in Lax, Full:
        assert accepts(constrain(cls), tokenizer, '{"a": 1}')
        assert not accepts(constrain(cls), tokenizer, '{"b": 1}')


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def test_a_union_needs_its_tag_even_if_that_has_a_default(constrain, tokenizer):
    class Home(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    reply = '{"pet": {"kind": "dog"}}'
    assert accepts(constrain(Home), tokenizer, reply)
    assert constrain(Home).grammar.parse(reply) == Home(pet=Dog())
    for other in '{"pet": {}}', '{"pet": {"kind": "dog"}, "more": 1}':
        assert not accepts(constrain(Home), tokenizer, other)


Item = typing.TypeVar("Item")


class Page(pydantic.BaseModel, typing.Generic[Item]):
    item: Item


@dataclass
class Größe:
    item: "Größe | None"


@pytest.mark.parametrize(
    ("cls", "reply", "value"),
    [
        (Page[Cat], '{"item": {}}', Page[Cat](item=Cat())),
        (Größe, '{"item": {"item": null}}', Größe(Größe(None))),
    ],
)
def test_a_class_may_have_any_name(cls, reply, value, constrain, tokenizer):
    assert accepts(constrain(cls), tokenizer, reply)
    assert constrain(cls).grammar.parse(reply) == value


def test_a_field_of_pydantic_holds_in_a_dataclass(constrain, tokenizer):
    @dataclass
    class Person:
        age: Annotated[int, pydantic.Field(ge=0)]

    assert accepts(constrain(Person), tokenizer, '{"age": 0}')
    assert not accepts(constrain(Person), tokenizer, '{"age": -1}')


@pytest.mark.parametrize("closer", ["</think>", "<tool_call|>"], ids=["text", "control token"])
def test_reasoning_is_free_and_the_answer_after_it_is_not(closer, constrain, tokenizer):
    thought = f"Let me {{see}}.\n{closer}\n\n"
    replies = ["7", f"{thought}7", f"<think>{thought}7", f"<think>{thought}x", "<think>7"]

    def allowed(opened):
        reasoning = Reasoning("<think>", closer, opened)
        return [accepts(constrain(DIGIT, None, reasoning), tokenizer, reply) for reply in replies]

    assert allowed(opened=False) == [True, False, True, False, False]
    assert allowed(opened=True) == [False, True, True, False, False]


def check_forced_tokens(tokenizer, size):
    constraint = Grammars(tokenizer, size).constraint(record(**{"the größe": DIGIT}))
    forced = constraint.forced()
    assert b"".join(map(tokenizer.token_bytes, forced)).startswith('{"the größe'.encode())
    for token in forced:
        assert np.flatnonzero(constraint.mask() == 0).tolist() == [token]
        constraint.advance(token)
    assert not constraint.finished


def test_forced_tokens_are_the_only_ones_that_the_mask_allows(tokenizer):
    check_forced_tokens(tokenizer, VOCABULARY_SIZE)


def test_forced_tokens_get_no_leading_space_from_sentencepiece():
    tokenizer = load_tokenizer(real.shared("tokenizer-vectors/ggml-vocab-llama-spm.gguf"))
    check_forced_tokens(tokenizer, tokenizer.size)


def test_any_end_token_ends_a_complete_reply_and_nothing_else_does(constrain, tokenizer):
    constraint = constrain(["a"])
    constraint.advance(tokenizer.token_id("a"))
    assert constraint.finished and len(tokenizer.end_tokens) > 1
    assert set(np.flatnonzero(constraint.mask() == 0)) == tokenizer.end_tokens
