"""Any schema holds for a tool's arguments, in every notation."""

import jsonschema
import pytest
from support.grammars import TEMPLATES, accepts, random_reply
from support.schemas import DIGIT, SCHEMAS, array, record, text

from pyengine import InvalidReplyError
from pyengine.text import ChatTemplate, ReplyText
from pyengine.text.tools import ToolCall, ToolUse

notations = pytest.mark.parametrize("family", ["hermes", "qwen35", "gemma4", "lfm2"])


@pytest.fixture(scope="module")
def use(tokenizer):
    templates = {family: ChatTemplate(tokenizer, source) for family, source in TEMPLATES.items()}

    def use(family, parameters, choice="f"):
        return ToolUse(templates[family], [{"name": "f", "parameters": parameters}], choice)

    return use


def written(tools, arguments):
    call = ToolCall("1", "f", arguments).as_dict()
    messages = [
        {"role": "user", "content": "Go."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Done."},
    ]
    return tools.render(messages).text.split("<|im_start|>assistant\n")[1].split("<|im_end|>")[0]


def calls_in(tools, reply):
    parser = tools.parser()
    assert parser.push(reply) + parser.finish() == ""
    return parser.calls


@pytest.fixture(scope="module")
def read_back(constrain, tokenizer):
    """The checked arguments of a call, or None if the grammar does not allow it."""

    def read_back(tools, reply):
        constraint = constrain(None, tools)
        if not accepts(constraint, tokenizer, reply):
            return None
        [call] = calls_in(tools, reply)
        constraint.grammar.check_call(call)
        return call.arguments

    return read_back


@notations
@pytest.mark.parametrize("name", SCHEMAS)
def test_a_walk_through_a_parameter_is_valid(family, name, use, constrain, tokenizer):
    parameters = record(p=SCHEMAS[name] | {"$id": "urn:p"})
    tools = use(family, parameters)
    walks = (random_reply(constrain(None, tools), tokenizer, s, ["\n"], 300) for s in range(20))
    tokens = next(filter(None, walks))
    decoder = ReplyText(tokenizer, keep=tools.markers)
    [call] = calls_in(tools, "".join(decoder.push(token).text for token in tokens))
    jsonschema.validate(call.arguments, parameters, format_checker=jsonschema.FormatChecker())


@notations
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        (record("bc", a=DIGIT, b=DIGIT, c=DIGIT), {"c": 1, "a": 2, "b": 3}),
        (record(o=record("ab", a=DIGIT, b=DIGIT)), {"o": {"b": 1, "a": 2}}),
        ({"type": "object"}, {"a": "x y", "b": 1.5, "c": [1, "2"], "d": {"e": True}, "f": "1 a"}),
        (record(a=DIGIT) | {"additionalProperties": text()}, {"b": "12", "a": 1}),
        (record(o={"type": "object", "properties": {}}), {"o": {"any": "thing"}}),
        ({"anyOf": [record(a=DIGIT), record(b=text())]}, {"b": "1"}),
        ({"allOf": [record(a=DIGIT), record(b=text())]}, {"a": 1, "b": "1"}),
        ({"const": {"a": 1, "b": "1"}}, {"a": 1, "b": "1"}),
        (record(day=text(format="date")), {"day": "2024-03-03"}),
        (record(a=text(), b=text(), c=text()), {"a": "02134", "b": "true", "c": "null"}),
        (record(a={"type": ["string", "null"]}, b=text(nullable=True)), {"a": "4", "b": None}),
        (record(a={"anyOf": [text(maxLength=2), array(DIGIT)]}), {"a": [1, 2, 3]}),
        (record(a={"anyOf": [text(), DIGIT]}), {"a": "12"}),
        (record(a=text()), {"a": ""}),
        (record(a=text()), {"a": ' "x" \\n\n  y\n'}),
        (record(o=record(s=text(maxLength=65536, pattern=r"\S"))), {"o": {"s": " a "}}),
        (record(a=text(minLength=1, maxLength=4000), b=DIGIT), {"a": "x\n</p>\n" * 9, "b": 1}),
        (record("a", a={"not": {}}), {}),
    ],
    ids=lambda value: str(value)[-50:],
)
def test_what_a_template_writes_is_read_back(family, parameters, arguments, use, read_back):
    tools = use(family, parameters)
    assert read_back(tools, written(tools, arguments)) == arguments


@pytest.mark.parametrize(
    ("family", "call", "member", "separator"),
    [
        ("gemma4", "<|tool_call>call:f{%s}<tool_call|>", "%s:1", ","),
        ("lfm2", "<|tool_call_start|>[f(%s)]<|tool_call_end|>", "%s=1", ", "),
        (
            "qwen35",
            "<tool_call>\n<function=f>\n%s</function>\n</tool_call>",
            "<parameter=%s>\n1\n</parameter>\n",
            "",
        ),
    ],
)
def test_optional_arguments_come_anywhere_but_once(family, call, member, separator, use, read_back):
    tools = use(family, record("xy", a=DIGIT, b=DIGIT, x=DIGIT, y=DIGIT))
    orders = ["ab", "yaxb", "abyx", "ba", "axbx", "xy", "aab"]
    replies = {keys: call % separator.join(member % key for key in keys) for keys in orders}
    assert [keys for keys in orders if read_back(tools, replies[keys])] == orders[:3]


def test_lfm2_may_write_python_literals(use, read_back):
    tools = use("lfm2", record(a=text(), b=array({"enum": ["x", None]}), c=text(format="date")))
    call = r"f(a='it's \'so\'\n', b=['x', None], c='2024-03-03')"
    arguments = read_back(tools, f"<|tool_call_start|>[{call}]<|tool_call_end|>")
    assert arguments == {"a": "it's 'so'\n", "b": ["x", None], "c": "2024-03-03"}


@notations
def test_a_call_that_fails_its_check_raises(family, use, read_back):
    tools = use(family, record(tags=array(text(), uniqueItems=True)))
    with pytest.raises(InvalidReplyError, match=r"call of f .* 'uniqueItems' at \$\.tags"):
        read_back(tools, written(tools, {"tags": ["a", "a"]}))


@notations
def test_a_tool_without_parameters_takes_none(family, use, read_back):
    tools = use(family, {"type": "object", "properties": {}})
    assert read_back(tools, written(tools, {})) == {}
    assert read_back(tools, written(tools, {"a": 1})) is None


@notations
def test_a_tool_that_cannot_be_called_is_refused_by_name(family, use, constrain):
    with pytest.raises(ValueError, match="no arguments fit the parameters of f"):
        constrain(None, use(family, record(a={"type": "integer", "enum": ["1"]})))


def test_a_blank_line_may_part_two_calls(use, constrain, tokenizer):
    tools = use("hermes", record(a=DIGIT), "auto")
    reply = "\n\n".join(written(tools, {"a": number}) for number in (1, 2))
    assert accepts(constrain(None, tools), tokenizer, reply)
    assert [call.arguments["a"] for call in calls_in(tools, reply)] == [1, 2]


def test_a_definition_may_be_mcps_or_anthropics(tokenizer):
    template = ChatTemplate(tokenizer, TEMPLATES["hermes"])
    extras = {"name": "f", "title": "F", "annotations": {}, "outputSchema": record(b=DIGIT)}
    for field in "parameters", "inputSchema", "input_schema":
        [tool] = ToolUse(template, [extras | {field: record(a=DIGIT)}]).tools
        assert tool.parameters == record(a=DIGIT)
    with pytest.raises(ValueError, match="'params' where 'parameters'"):
        ToolUse(template, [extras | {"params": record(a=DIGIT)}])
