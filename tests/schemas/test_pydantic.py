"""Each of pydantic's field types works as a type, and as the schema that pydantic writes for it."""

import collections
import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import math
import pathlib
import re
import typing
import uuid
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
from pydantic import Field
from support.grammars import accepts, random_reply
from typing_extensions import TypeAliasType

from pyengine import InvalidReplyError
from pyengine.text.tools.definitions import define


class Colour(enum.Enum):
    RED = "red"


class Level(enum.IntEnum):
    LOW = 1


class Point(typing.NamedTuple):
    x: int
    y: int = 0


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    pup: "Dog | None" = None


def uuid_of(version):
    return f"12345678-1234-{version}234-9234-123456789abc"


MOMENT = "2024-03-03T14:30:00Z"
EXAMPLES = [
    (bool, True),
    (int, -3),
    (float, 1.5),
    (str, "é"),
    (bytes, "abc"),
    (type(None), None),
    (Any, {"a": [1]}),
    (complex, "1+2j"),
    (decimal.Decimal, "19.99"),
    (fractions.Fraction, "1/3"),
    (datetime.date, "2024-03-03"),
    (datetime.time, "14:30:00Z"),
    (datetime.datetime, MOMENT),
    (datetime.timedelta, "P1DT2H"),
    (uuid.UUID, uuid_of(4)),
    (pathlib.Path, "a/b"),
    (re.Pattern, "a+"),
    (Colour, "red"),
    (Level, 1),
    (Literal["a", 1], 1),
    (Point, [1, 2]),
    (Dog, {"kind": "dog", "pup": {"kind": "dog"}}),
    (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat"}),
    (int | str | None, None),
    (list[int], [1]),
    (tuple[int, str], [1, "a"]),
    (tuple[int, ...], [1, 2]),
    (set[str], ["a", "b"]),
    (frozenset[Colour], ["red"]),
    (collections.deque[int], [1]),
    (typing.Sequence[int], [1]),
    (dict[str, int], {"a": 1}),
    (dict[int, str], {"1": "a"}),
    (dict[Colour, int], {"red": 1}),
    (dict[uuid.UUID, int], {uuid_of(4): 1}),
    (dict[Annotated[str, Field(pattern="^a")], int], {"ab": 1}),
    (collections.OrderedDict[str, int], {"a": 1}),
    (collections.Counter[str], {"a": 1}),
    (ipaddress.IPv4Address, "10.0.0.1"),
    (ipaddress.IPv4Interface, "10.0.0.1/8"),
    (ipaddress.IPv4Network, "10.0.0.0/8"),
    (ipaddress.IPv6Address, "::1"),
    (ipaddress.IPv6Interface, "fd00::1/8"),
    (ipaddress.IPv6Network, "fd00::/8"),
    (pydantic.IPvAnyAddress, "::1"),
    (pydantic.IPvAnyInterface, "10.0.0.1/8"),
    (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
    (pydantic.PositiveInt, 1),
    (pydantic.NegativeInt, -1),
    (pydantic.NonNegativeFloat, 0),
    (pydantic.NegativeFloat, -0.5),
    (pydantic.FiniteFloat, 2.5),
    (pydantic.StrictBool, False),
    (pydantic.conint(ge=-(2**63), lt=2**63), 2**62 + 1),
    (pydantic.confloat(gt=0, le=100, multiple_of=0.5), 2.5),
    (pydantic.condecimal(max_digits=5, decimal_places=2), "123.45"),
    (pydantic.constr(min_length=2, max_length=4, pattern="^[a-z]+$"), "abc"),
    (pydantic.conbytes(max_length=3), "ab"),
    (pydantic.conlist(int, min_length=1, max_length=2), [1]),
    (pydantic.conset(int, min_length=1), [1, 2]),
    (pydantic.PastDate, "1999-01-01"),
    (pydantic.FutureDate, "2999-01-01"),
    (pydantic.PastDatetime, MOMENT),
    (pydantic.AwareDatetime, MOMENT),
    (pydantic.UUID1, uuid_of(1)),
    (pydantic.UUID3, uuid_of(3)),
    (pydantic.UUID4, uuid_of(4)),
    (pydantic.UUID5, uuid_of(5)),
    (pydantic.SecretStr, "a"),
    (pydantic.SecretBytes, "a"),
    (pydantic.Base64Str, "YQ=="),
    (pydantic.Base64UrlBytes, "YQ=="),
    (pydantic.ByteSize, "1.5 MB"),
    (pydantic.Json[list[int]], "[1]"),
    (pydantic.JsonValue, [1, {"a": None}]),
    (pydantic.ImportString, "math.pi"),
    (pydantic.DirectoryPath, "."),
    (pydantic.FilePath, __file__),
    (pydantic.NewPath, "no such file"),
    (pydantic.AnyUrl, "urn:a:b"),
    (pydantic.HttpUrl, "https://example.org/a?b=c"),
    (pydantic.FileUrl, "file:///a"),
    (pydantic.WebsocketUrl, "wss://example.org"),
    (pydantic.PostgresDsn, "postgres://a:b@example.org:5432/c"),
    (pydantic.RedisDsn, "redis://example.org/0"),
]
examples = pytest.mark.parametrize(("hint", "example"), EXAMPLES, ids=lambda each: str(each)[:50])


def model_of(hint):
    return pydantic.create_model("Record", field=(hint, ...))


@examples
def test_a_value_of_the_type_can_be_written_and_is_built(hint, example, constrain, tokenizer):
    model = model_of(hint)
    reply = json.dumps({"field": example}, ensure_ascii=False)
    assert accepts(constrain(model), tokenizer, reply)
    assert constrain(model).grammar.parse(reply) == model.model_validate_json(reply)


@examples
def test_a_walk_through_the_schema_gives_a_valid_value(hint, example, constrain, tokenizer):
    schema = model_of(hint).model_json_schema()
    assert accepts(constrain(schema), tokenizer, json.dumps({"field": example}, ensure_ascii=False))
    for seed in range(8):
        tokens = random_reply(constrain(schema), tokenizer, seed, limit=300)
        try:
            value = tokens and constrain(schema).grammar.parse(tokenizer.decode(tokens))
        except InvalidReplyError:
            continue
        if value:
            return jsonschema.validate(value, schema)
    pytest.fail("no walk gave a value")


@pytest.mark.parametrize(
    ("hint", "good", "bad"),
    [
        (datetime.time, ["14:30", "14:30:05.25", "14:30+01:00"], ["14", "14:30:00.0000000"]),
        (datetime.datetime, ["2024-03-03T14:30", "2024-03-03 14:30:00", MOMENT], ["2024-03-03"]),
        (pydantic.NaiveDatetime, [MOMENT[:-1]], [MOMENT]),
        (pydantic.AwareDatetime, [MOMENT], [MOMENT[:-1]]),
        (pydantic.HttpUrl, ["http://example.org"], ["ftp://example.org"]),
        (dict[int, int], [{"-1": 1}], [{"a": 1}]),
        (list[TypeAliasType("Age", Annotated[int, {"minimum": 0}])], [[0]], [[-1]]),
        (Annotated[float, Field(le=math.inf, examples=[math.inf])], [1.5], ["a"]),
    ],
)
def test_the_grammar_follows_the_type_beyond_its_schema(hint, good, bad, constrain, tokenizer):
    allowed = [each for each in good + bad if accepts(constrain(hint), tokenizer, json.dumps(each))]
    assert allowed == good
    for each in good:
        expected = pydantic.TypeAdapter(hint).validate_python(each)
        assert constrain(hint).grammar.parse(json.dumps(each)) == expected


@pytest.mark.parametrize(
    ("hint", "reply", "value"),
    [
        (Colour | str, '"red"', Colour.RED),
        (datetime.date | str, '"2024-03-03"', datetime.date(2024, 3, 3)),
        (int | str, '"12"', "12"),
    ],
)
def test_a_union_gives_its_first_type_that_fits(hint, reply, value, constrain):
    assert constrain(hint).grammar.parse(reply) == value


def test_the_error_of_a_validator_reaches_the_caller(constrain):
    with pytest.raises(pydantic.ValidationError, match="past"):
        constrain(pydantic.PastDate).grammar.parse('"2999-01-01"')


def test_the_definition_of_a_function_has_nothing_that_it_does_not_say():
    def paint(title: Annotated[str, "Its name", {"maxLength": 9}], colour: Colour = Colour.RED): ...

    assert define(paint).parameters == {
        "type": "object",
        "properties": {
            "title": {"type": "string", "description": "Its name", "maxLength": 9},
            "colour": {"type": "string", "enum": ["red"]},
        },
        "required": ["title"],
        "additionalProperties": False,
    }
