"""What the grammar enforces of a JSON Schema, and what the check of the finished value catches."""

import itertools
import json

import pytest
from support.grammars import accepts
from support.schemas import BOOLEAN, DIGIT, array, integer, number, record, text

from pyengine import InvalidReplyError
from pyengine.sampling.schemas import form_of

OPENAPI = {"components": {"schemas": {"a/b": DIGIT}}, "$ref": "#/components/schemas/a~1b"}
CASES = [
    {"if": record(kind={"const": kind}), "then": record(**{f"only{kind}": DIGIT})}
    for kind in range(12)
]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (BOOLEAN | {"nullable": True}, [True, None], [1]),
        ({"enum": ["a"], "nullable": True}, ["a", None], ["b"]),
        (integer(format="int32"), [2**31 - 1, -(2**31)], [2**31]),
        (integer(format="int64"), [2**63 - 1, -(2**63), 0, 2**53 + 1], [2**63, -(2**63) - 1]),
        (integer(format="uint64", exclusiveMinimum=9), [10, 2**64 - 1], [9, -10, 2**64]),
        (integer(minimum=1, exclusiveMinimum=True, maximum=2, exclusiveMaximum=False), [2], [1, 3]),
        (number(multipleOf=0.01), [19.99], [19.999]),
        (array([DIGIT, BOOLEAN], additionalItems=False), [[1, True], []], [[True], [1, True, 1]]),
        (array(DIGIT, maxItems=2**31 - 1), [[1, 2]], [[10]]),
        (text(minLength=1, maxLength=2**31 - 1), ["a"], [""]),
        ({"type": "OBJECT", "properties": {"a": {"type": "INTEGER"}}}, [{"a": 1}], [{"a": "1"}]),
        ({"type": "dict", "properties": {"a": DIGIT | {"required": True}}}, [{"a": 1}], [{}]),
        ({"type": "object", "properties": [], "required": None}, [{}, {"a": [1]}], [[]]),
        (record("ab", a=DIGIT, b=DIGIT) | {"dependencies": {"a": ["b"]}}, [{"b": 1}], [{"a": 1}]),
        (OPENAPI, [1], [10]),
        ({"name": "digit", "strict": True, "schema": DIGIT}, [1], [10, {}]),
        ({"type": "ARRAY", "items": DIGIT, "maxItems": "1"}, [[1]], [[1, 2]]),
        ({"type": "INTEGER", "format": "enum", "enum": ["101", "-2"]}, [101, -2], ["101", 2]),
        (record(a=DIGIT, b={"$ref": "#/properties/a"}), [{"a": 1, "b": 2}], [{"a": 1, "b": 10}]),
        ({"$defs": {"a": DIGIT | {"$anchor": "digit"}}, "$ref": "#digit"}, [1], [10]),
        (array({"enum": ["a", "b"]}, uniqueItems=True), [["b", "a"], []], [["a", "a"]]),
        (text(format="time"), ["23:59:59.5+01:00"], ["23:59:59", "24:00:00Z"]),
        (text(format="time", pattern=r"^\d\d:\d\d$"), ["09:30"], ["29:30", "09:30:00Z"]),
        (text(format="time", enum=["9 am"]), ["9 am"], ["09:30:00Z"]),
        (text(format="ipv6"), ["::1", "1:2:3:4:5:6:7:8", "1::"], ["1::2::3", "1:2"]),
        (text(format="uri"), ["https://a.b:80/c?d=%20#e", "urn:a:b", "file:///a"], ["a b", "/a"]),
    ],
    ids=lambda value: str(value)[:60],
)
def test_the_grammar_and_the_check_agree(schema, good, bad, constrain, tokenizer):
    for value in good:
        assert accepts(constrain(schema), tokenizer, json.dumps(value))
        assert constrain(schema).grammar.parse(json.dumps(value)) == value
    for value in bad:
        assert not accepts(constrain(schema), tokenizer, json.dumps(value))
        with pytest.raises(InvalidReplyError):
            constrain(schema).grammar.parse(json.dumps(value))


@pytest.mark.parametrize(
    ("schema", "good", "bad", "named"),
    [
        (array(text(), uniqueItems=True), ["a", "b"], ["a", "a"], "uniqueItems"),
        (text() | {"not": {"const": "a"}}, "b", "a", "not"),
        ({"oneOf": [text(), text(maxLength=1)]}, "ab", "a", "oneOf"),
        (array(DIGIT, contains={"const": 1}), [2, 1], [2], "contains"),
        (DIGIT | {"if": {"minimum": 5}, "then": {"multipleOf": 2}}, 3, 7, "multipleOf"),
        (
            record(kind=integer()) | {"allOf": CASES},
            {"kind": 11, "only11": 1},
            {"kind": 11},
            "required",
        ),
    ],
    ids=lambda value: str(value)[:60],
)
def test_a_failed_check_names_its_keyword_and_path(schema, good, bad, named, constrain, tokenizer):
    schema = record(field=schema)
    assert accepts(constrain(schema), tokenizer, json.dumps({"field": good}))
    assert constrain(schema).grammar.parse(json.dumps({"field": good})) == {"field": good}
    with pytest.raises(InvalidReplyError, match=rf"'{named}' at \$\.field"):
        constrain(schema).grammar.parse(json.dumps({"field": bad}))


@pytest.mark.parametrize("reply", ['{"a": 1, "a": 2}', '{"a": 1e999}'])
def test_nothing_that_was_written_is_lost_in_parsing(reply, constrain):
    with pytest.raises(InvalidReplyError, match=r"two values|1e999"):
        constrain({"type": "object"}).grammar.parse(reply)


def test_required_keys_keep_their_order_and_optional_ones_come_anywhere(constrain, tokenizer):
    schema = array(record("xy", a=DIGIT, x=DIGIT, b=DIGIT, y=DIGIT))
    for count in range(5):
        for keys in itertools.product("abxy", repeat=count):
            is_valid = len(set(keys)) == count and [k for k in keys if k in "ab"] == ["a", "b"]
            reply = "[{" + ", ".join(f'"{key}": 1' for key in keys) + "}]"
            assert accepts(constrain(schema), tokenizer, reply) == is_valid, reply


@pytest.mark.parametrize("count", [60, 300])
def test_many_optional_keys_take_a_small_grammar(count, constrain, tokenizer):
    keys = [f"key{number}" for number in range(count)]
    schema = record(keys, name=DIGIT, **dict.fromkeys(keys, DIGIT))
    assert len(form_of(schema).lark) < 200 * count
    backwards = json.dumps(dict.fromkeys([*reversed(keys[-60:]), "name"], 1))
    assert accepts(constrain(schema), tokenizer, backwards)
    assert not accepts(constrain(schema), tokenizer, '{"key59": 1, "name": 1, "key59": 1}')


def test_the_last_key_that_is_left_is_forced(constrain, tokenizer):
    constraint = constrain(record("a", a=DIGIT, needed=DIGIT))
    for character in '{"a": 1':
        constraint.advance(*tokenizer.encode(character, add_special=False))
    assert tokenizer.decode(constraint.forced()).startswith(', "needed"')


def test_one_schema_is_compiled_once():
    assert form_of(record(a=DIGIT)) is form_of(record(a=DIGIT))


SLOW = r"^(a|aa|a{3})+(?<!b)\1$"
DOUBLING = {str(n): {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)} | {"60": {}}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        ({"pattern": SLOW}, "a" * 200 + "b"),
        ({"patternProperties": {SLOW: {}}, "unevaluatedProperties": False}, {"a" * 200 + "b": 1}),
        ({"contains": {"$ref": "#/$defs/0"}, "$defs": DOUBLING}, [1]),
    ],
    ids=["pattern", "key", "references"],
)
def test_a_check_that_would_never_end_fails(schema, value, constrain, monkeypatch):
    monkeypatch.setattr("pyengine.schemas.schema._SECONDS_TO_CHECK", 0.05)
    with pytest.raises(InvalidReplyError, match="too long"):
        constrain(schema).grammar.parse(json.dumps(value))


def test_a_schema_that_would_never_compile_is_refused(constrain, monkeypatch):
    monkeypatch.setattr("pyengine.schemas.schema._SECONDS_TO_COMPILE", 0.05)
    with pytest.raises(ValueError, match="too long"):
        constrain({"$ref": "#/$defs/0", "$defs": DOUBLING})
