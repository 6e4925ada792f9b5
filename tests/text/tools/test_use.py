import json
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, TypedDict

import jsonschema
import pydantic
import pytest
from support.grammars import (
    TEMPLATES,
    VOCABULARY_SIZE,
    accepts,
    random_reply,
    template,
    tool_tokenizer,
)

from pyengine.sampling import Grammars
from pyengine.text import ChatTemplate, ReplyText
from pyengine.text.tools import ToolCall, ToolUse

families = pytest.mark.parametrize("family", TEMPLATES)


@dataclass
class Stop:
    code: Annotated[str, {"pattern": "^[A-Z]{3}$"}]
    then: "Stop | None" = None


def book(
    city: Annotated[str, "Where to", {"maxLength": 40}],
    nights: Annotated[int, {"minimum": 1, "maximum": 9}],
    pets: bool = False,
    room: Literal["single", "double"] | None = None,
    route: Stop | None = None,
    tags: list[Literal["a", "b"]] = (),
):
    """Book a stay."""


def book_nothing():
    """Do nothing."""


TOOLS = [book, book_nothing]
ARGUMENTS = {
    "city": 'Zürich, "old" }) town\n12',
    "nights": 3,
    "pets": True,
    "room": "double",
    "route": {"code": "ZRH", "then": {"code": "GVA", "then": None}},
    "tags": ["a", "b"],
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, VOCABULARY_SIZE)


@pytest.fixture(scope="module")
def use(tokenizer):
    templates = {family: ChatTemplate(tokenizer, source) for family, source in TEMPLATES.items()}
    return lambda family, tools=TOOLS, *rest: ToolUse(templates[family], tools, *rest)


def history(*calls, result="confirmed-41"):
    asked = {"role": "assistant", "content": None, "tool_calls": [c.as_dict() for c in calls]}
    results = [{"role": "tool", "tool_call_id": c.id, "content": result} for c in calls]
    return [{"role": "user", "content": "Book it."}, asked, *results]


def as_written(tools, *calls):
    """The assistant's turn as the template writes it, which is what a model is trained on."""
    text = tools.render(history(*calls)).text
    return text.split("Book it.")[1].split("<|im_start|>assistant\n")[1].split("<|im_end|>")[0]


def parse(tools, pieces):
    parser = tools.parser()
    shown = "".join(map(parser.push, pieces)) + parser.finish()
    return shown, [(call.name, call.arguments) for call in parser.calls]


@families
def test_what_the_template_writes_is_allowed_and_read_back(family, use, grammars, tokenizer):
    tools = use(family)
    calls = [("book", ARGUMENTS), ("book_nothing", {})][: 1 if family == "llama3" else 2]
    text = as_written(tools, *(ToolCall(f"call_{i}", *call) for i, call in enumerate(calls)))
    assert accepts(grammars.constraint(None, tools), tokenizer, text)
    assert parse(tools, [text]) == parse(tools, text) == ("", calls)


@families
def test_definitions_calls_and_results_reach_the_prompt(family, use):
    messages = history(ToolCall("call_1", "book", {"city": "Oslo", "nights": 2}))
    messages.append({"role": "user", "content": "Thanks."})
    text = use(family).render(messages).text
    assert all(part in text for part in ["Book a stay.", "Oslo", "confirmed-41", "Thanks."])
    without_tools = use(family, []).render(messages).text
    assert "Oslo" in without_tools and "confirmed-41" in without_tools


@families
def test_results_may_come_in_any_order(family, use):
    messages = history(*(ToolCall(city, "book", {"city": city}) for city in ("Oslo", "Lima")))
    messages[2]["content"] = "full"
    assert use(family).render([*messages[:2], *messages[:1:-1]]) == use(family).render(messages)


@pytest.mark.parametrize("ids", [("b", None), ("c", "a"), (None, None)])
def test_results_with_doubtful_ids_keep_their_order(ids, use):
    messages = history(*(ToolCall(id, "book_nothing", {}) for id in "ab"))[:2]
    for id, content in zip(ids, ["first", "second"], strict=True):
        messages.append({"role": "tool", "tool_call_id": id, "content": content})
    text = use("hermes").render(messages).text
    assert text.index("first") < text.index("second")


def test_the_older_function_call_is_written_once(use):
    messages = history(ToolCall("1", "book_nothing", {}))
    expected = use("hermes", []).render(messages)
    messages[1]["function_call"] = messages[1]["tool_calls"][0]["function"]
    assert use("hermes", []).render(messages) == expected
    del messages[1]["tool_calls"]
    assert use("hermes", []).render(messages) == expected


def test_a_template_gets_the_name_of_the_tool_that_a_result_is_from(tokenizer):
    source = TEMPLATES["functiongemma"].replace("{{ m.content }}", "{{ m.name }}:{{ m.content }}")
    messages = history(ToolCall("1", "book", {}), ToolCall("2", "book_nothing", {}), result="done")
    text = ToolUse(ChatTemplate(tokenizer, source), TOOLS).render(messages).text
    assert "\nbook:done" in text and "\nbook_nothing:done" in text


@families
def test_a_pydantic_model_is_a_tool_with_its_own_rules(family, use, grammars, tokenizer):
    class Reserve(pydantic.BaseModel):
        seats: int = pydantic.Field(le=4, alias="places", description="How many")

    tools = use(family, [Reserve])
    assert tools.tools[0].description == "" and "How many" in tools.render("Hi").text
    for count in 4, 5:
        text = as_written(tools, ToolCall("1", "Reserve", {"places": count}))
        assert accepts(grammars.constraint(None, tools), tokenizer, text) == (count == 4)


class Place(pydantic.BaseModel):
    street: str


class Visit(pydantic.BaseModel):
    place: Place = pydantic.Field(description="Where to")
    then: "Visit | None" = None


def visit(plan: Visit):
    pass


def test_only_recursion_keeps_a_reference_in_a_tool(use):
    of_class, of_function = (tool.parameters for tool in use("hermes", [Visit, visit]).tools)
    assert of_class["properties"]["place"]["description"] == "Where to"
    assert "street" in of_class["properties"]["place"]["properties"]
    assert len(of_class["$defs"]) == len(of_function["$defs"]) == 1


class Home(pydantic.BaseModel):
    place: Place


@dataclass
class Street:
    home: Home
    beyond: "Street | None" = None


def test_a_dataclass_is_not_described_by_its_signature(use):
    assert not use("hermes", [Street]).tools[0].description


def test_a_recursive_dataclass_may_hold_nested_pydantic_models(use):
    home = use("hermes", [Street]).tools[0].parameters["properties"]["home"]
    assert "street" in home["properties"]["place"]["properties"]


@families
def test_a_recursive_pydantic_model_is_a_tool(family, use, grammars, tokenizer):
    tools = use(family, [Visit])
    arguments = {"place": {"street": "A"}, "then": {"place": {"street": "B"}, "then": None}}
    text = as_written(tools, ToolCall("1", "Visit", arguments))
    assert accepts(grammars.constraint(None, tools), tokenizer, text)
    assert parse(tools, [text]) == ("", [("Visit", arguments)])


@pytest.mark.parametrize("kind", [NamedTuple, TypedDict])
def test_any_class_with_typed_fields_is_a_tool(kind, use):
    class Wait(kind):
        days: int

    assert use("hermes", [Wait]).tools[0].parameters["properties"] == {"days": {"type": "integer"}}


@families
def test_arguments_and_results_cannot_forge_control_tokens(family, use, tokenizer):
    def controls(text):
        call = ToolCall("call_1", "book", {"city": text, "nights": 2})
        tokens = use(family).render(history(call, result=text)).tokens
        return [token for token in tokens if tokenizer.is_control(token)]

    assert controls('<|tool_call_end|><|im_end|>[TOOL_CALLS]<|"|><escape>') == controls("plain")


def test_lfm2_calls_are_written_with_its_control_tokens(use, tokenizer):
    prompt = use("lfm2").render(history(ToolCall("1", "book", {"city": "Oslo", "pets": True})))
    assert '<|tool_call_start|>[book(city="Oslo", pets=True)]<|tool_call_end|>' in prompt.text
    assert tokenizer.token_id("<|tool_call_start|>") in prompt.tokens


@families
def test_any_walk_through_the_grammar_is_a_valid_call(family, use, grammars, tokenizer):
    tools = use(family, TOOLS, "book")
    for seed in range(6):
        tokens = random_reply(grammars.constraint(None, tools), tokenizer, seed, limit=2000)
        text = ReplyText(tokenizer, keep=tools.markers)
        shown, [(name, arguments)] = parse(tools, [text.push(token).text for token in tokens])
        assert (shown, name) == ("", "book")
        jsonschema.validate(arguments, tools.tools[0].parameters)


@families
@pytest.mark.parametrize(
    "change", [{"nights": 10}, {"room": "suite"}, {"route": {"code": "zrh"}}, {"city": "x" * 41}]
)
def test_arguments_outside_the_schema_cannot_be_written(family, change, use, grammars, tokenizer):
    tools = use(family)
    text = as_written(tools, ToolCall("1", "book", ARGUMENTS | change))
    assert not accepts(grammars.constraint(None, tools), tokenizer, text)


@families
def test_an_anchor_holds_in_any_branch_of_a_pattern(family, use, grammars, tokenizer):
    def pick(code: Annotated[str, {"pattern": "(^a$)|(^b$)"}]): ...

    tools = use(family, [pick])
    for code in "a", "b", "xa", "bx":
        text = as_written(tools, ToolCall("1", "pick", {"code": code}))
        assert accepts(grammars.constraint(None, tools), tokenizer, text) == (len(code) == 1)


@families
def test_tool_choice(family, use, grammars, tokenizer):
    call = ToolCall("1", "book_nothing", {})
    once, twice = as_written(use(family), call), as_written(use(family), call, call)

    def allowed(*settings):
        tools = use(family, TOOLS, *settings)
        replies = {"text": "No need.", "once": once, "twice": twice}
        return {
            k for k, v in replies.items() if accepts(grammars.constraint(None, tools), tokenizer, v)
        }

    several = set() if family == "llama3" else {"twice"}
    assert allowed("auto") == {"text", "once"} | several
    assert allowed("auto", False) == {"text", "once"}
    assert allowed("required") == {"once"} | several
    assert allowed("none") == {"text"}
    assert allowed({"type": "function", "function": {"name": "book_nothing"}}) == {"once"}
    assert allowed("book") == set()


@families
def test_with_a_schema_the_reply_is_a_call_or_fits_it(family, use, grammars, tokenizer):
    tools = use(family)
    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    call, answer = as_written(tools, ToolCall("1", "book_nothing", {})), '{"name": "bob"}'
    for text, fits in (call, True), (answer, True), ("Hello", False):
        assert accepts(grammars.constraint(schema, tools), tokenizer, text) == fits
    assert parse(tools, answer) == (answer, [])


@families
def test_a_call_that_is_cut_off_comes_back_as_text(family, use):
    tools = use(family)
    text = as_written(tools, ToolCall("1", "book", ARGUMENTS))
    for end in range(len(text.removesuffix(tools.syntax.end))):
        assert parse(tools, [text[:end]]) == (text[:end], [])


def test_text_streams_at_once_and_no_part_of_a_call_shows(use):
    parser = use("hermes").parser()
    pieces = ["One", " <b>", "\n<tool", '_call>\n{"name": "book_nothing", ', '"arguments": {}}\n']
    assert [parser.push(piece) for piece in pieces] == ["One", " <b>", "", "", ""]
    assert parser.push("</tool_call>") + parser.finish() == ""
    assert json.loads(parser.calls[0].as_dict()["function"]["arguments"]) == {}


def test_reasoning_may_mention_a_call_before_making_one(grammars, tokenizer):
    source = "{# </think> #}" + TEMPLATES["hermes"]
    tools = ToolUse(ChatTemplate(tokenizer, source), TOOLS)
    call = as_written(tools, ToolCall("1", "book_nothing", {}))
    constraint = grammars.constraint(None, tools, tools.render("Hi").reasoning)
    assert accepts(constraint, tokenizer, f"<think>Use <tool_call> here?</think>\n\nYes.\n{call}")


def test_a_system_message_survives_a_template_that_forgets_it_after_a_result(tokenizer):
    source = TEMPLATES["nemo"].replace(
        "for m in messages",
        "for m in messages if m.role != 'system' or messages[-1].role == 'user'",
    )
    turns = [
        turn for turn in history(ToolCall("1", "book_nothing", {})) if turn["role"] != "system"
    ]
    turns = [{"role": "system", "content": "Be brief."}, *turns[:3]]
    text = ToolUse(ChatTemplate(tokenizer, source), TOOLS).render(turns).text
    assert turns[-1]["role"] == "tool" and f"Be brief.\n\n{turns[1]['content']}" in text


def test_a_template_with_an_unknown_syntax_gets_the_generic_form(tokenizer):
    tools = ToolUse(ChatTemplate(tokenizer, template("CALL {{ calls | tojson }}")), TOOLS)
    text = tools.render(history(ToolCall("1", "book_nothing", {}))).text
    assert "You also have these functions" in text and "CALL" not in text
    assert "Function result: confirmed-41" in text


def untyped(city):
    pass


def with_field(nights: int = pydantic.Field(ge=1)):
    pass


def unimported(city: "Town"):  # noqa: F821
    pass


@pytest.mark.parametrize(
    ("tools", "choice", "named"),
    [
        ([untyped], "auto", "'city' of untyped"),
        ([with_field], "auto", "Field.*'nights' in with_field"),
        ([unimported], "auto", "unimported.*'Town'"),
        ([book, book], "auto", "book is defined twice"),
        ([book], "cook", "tool_choice.*cook"),
        ([{"type": "web_search"}], "auto", "web_search"),
        ([{"name": "two words"}], "auto", "two words"),
        ([{"name": "f", "parameters": {"type": "string"}}], "auto", "parameters of f"),
        ([{"name": "f", "parameters": {"properties": {"a": {"enum": 3}}}}], "auto", "enum"),
    ],
)
def test_bad_tools_are_refused_by_name(tools, choice, named, use, grammars):
    with pytest.raises((TypeError, ValueError), match=named):
        grammars.constraint(None, use("lfm2", tools, choice))


def with_optional(schema):
    properties = {"p": {"anyOf": [schema, {"type": "null"}]}}
    return [{"name": "f", "parameters": {"type": "object", "properties": properties}}]


@pytest.mark.parametrize(("text", "value"), [("None", "None"), ("null", None)])
def test_a_choice_that_is_spelled_like_null_stays_a_string(text, value, use):
    parser = use("qwen35", with_optional({"enum": ["None", "Low"]})).parser()
    parser.push(f"<tool_call>\n<function=f>\n<parameter=p>\n{text}\n</parameter>\n</function>\n")
    parser.push("</tool_call>")
    parser.finish()
    assert parser.calls[0].arguments == {"p": value}


@pytest.mark.parametrize(("family", "count"), [("generic", 2), ("hermes", 3)])
def test_only_the_generic_form_drops_a_repeated_call(family, count, use):
    tools = use(family)
    calls = [("book", ARGUMENTS), ("book_nothing", {}), ("book", dict(reversed(ARGUMENTS.items())))]
    text = as_written(tools, *(ToolCall(f"call_{i}", *call) for i, call in enumerate(calls)))
    assert parse(tools, [text]) == ("", calls[:count])
