"""A field that would change the answer is refused by name, and no input gives a 500."""

import json

import pydantic
import pytest
from support.frontends import fetch, serving

import pyengine
from pyengine.server.chat import ChatBody
from pyengine.server.completions import CompletionBody
from pyengine.server.response_input import ResponseBody

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
VALID = {
    CHAT: {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2},
    TEXT: {"prompt": "hi", "max_tokens": 2},
    RESPONSES: {"input": "hi", "max_output_tokens": 2},
    EMBEDDINGS: {"input": "hi"},
}


def user(content):
    return [{"role": "user", "content": content}]


def said(**fields):
    return [*user("hi"), {"role": "assistant", "content": "", **fields}]


@pytest.mark.parametrize(
    ("path", "change", "named"),
    [
        (CHAT, {"temprature": 1}, "temprature"),
        (CHAT, {"temperature": float("nan")}, "temperature"),
        (CHAT, {"top_p": 1.5}, "top_p"),
        (CHAT, {"n": 0}, "n"),
        (CHAT, {"n": 10**9}, "limit"),
        (CHAT, {"temprature": 0}, "did you mean temperature"),
        (CHAT, {"guided_new_thing": "x"}, "guided_new_thing"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities"),
        (CHAT, {"stop": [f"s{number}" for number in range(100_000)]}, "stop must be"),
        (CHAT, {f"field{number}": 1 for number in range(1000)}, "limit"),
        (CHAT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "contradicts"),
        (CHAT, {"logprobs": True, "top_logprobs": 200}, "top_logprobs"),
        (CHAT, {"messages": said(audio={"id": "audio_1"})}, "audio"),
        (CHAT, {"reasoning_effort": "hgih"}, "reasoning_effort"),
        (CHAT, {"logit_bias": {"288": 1}}, "288"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "usr", "content": "hi"}]}, "usr"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "schema"),
        (CHAT, {"tool_choice": "required"}, "tools"),
        (CHAT, {"messages": user([{"type": "image_url", "image_url": {"url": "a.png"}}])}, "image"),
        (CHAT, {"chat_template": "template.jinja"}, "chat_template"),
        (CHAT, {"lora": "adapter.gguf"}, "lora"),
        (CHAT, {"schema": "schema.json"}, "schema"),
        (CHAT, {"schema": {"$ref": "other.json"}}, "other.json"),
        (TEXT, {"prompt": [-1]}, "-1"),
        (TEXT, {"prompt": [2**40]}, str(2**40)),
        (TEXT, {"prompt": []}, "prompt"),
        (TEXT, {"prompt": ["a", "b", None]}, "prompt.2: Input should be a valid string"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 2}, "best_of"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "built-in"),
        (RESPONSES, {"tools": [{"name": "f"}], "tool_choice": {"type": "shell"}}, "shell"),
        (RESPONSES, {"prompt": {"id": "pmpt_1"}}, "prompt"),
        (RESPONSES, {"n": 2}, "one answer"),
        (RESPONSES, {"input": user([{"type": "input_file", "file_url": "a.pdf"}])}, "input_file"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        (RESPONSES, {"input": [{"type": "function_call", "name": "f"}]}, "call_id"),
        (EMBEDDINGS, {"dimensions": 65}, "dimensions"),
        (EMBEDDINGS, {"input": [[5, 6]]}, "check_embedding_ctx_length=False"),
        (EMBEDDINGS, {"input": [5, 6]}, "--embed-token-ids"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "2048"),
    ],
)
def test_refusals_name_the_cause(url, path, change, named):
    status, answer = fetch(url, path, VALID[path] | change)
    assert status == 400
    assert answer["error"].keys() == {"message", "type", "param", "code"}
    assert named in answer["error"]["message"]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe", b"[" * 10**5, b'{"input": "\\ud800"}']
)
def test_what_is_no_json_object_is_refused(url, body):
    assert {fetch(url, path, body)[0] for path in VALID} == {400}


@pytest.mark.parametrize(
    ("shape", "name"), [(ChatBody, "messages"), (CompletionBody, "prompt"), (ResponseBody, "input")]
)
def test_a_long_list_is_refused_at_its_first_fault(shape, name):
    with pytest.raises(pydantic.ValidationError) as caught:
        shape.model_validate_json(json.dumps({name: [True] * 1000}))
    assert caught.value.error_count() < 10


def test_nulls_and_a_byte_order_mark_change_nothing(url):
    plain = VALID[CHAT] | {"seed": 0}
    saved = json.dumps(plain | dict.fromkeys(["n", "stop", "tools", "audio"])).encode("utf-8-sig")
    assert fetch(url, CHAT, saved)[1]["choices"] == fetch(url, CHAT, plain)[1]["choices"]


def test_unknown_routes_and_methods_answer_in_the_same_shape(url):
    assert fetch(url, "/v1/files")[1]["error"]["message"].startswith("Not Found: GET /v1/files")
    assert fetch(url, CHAT)[0] == 405


def test_the_servers_defaults_yield_to_a_request(model):
    with serving(model, defaults={"max_tokens": 3, "ignore_eos": True, "overflow": "trim"}) as url:
        for path, body, tokens in [(TEXT, {"prompt": "hi"}, 3), (CHAT, VALID[CHAT], 2)]:
            assert fetch(url, path, body)[1]["usage"]["completion_tokens"] == tokens


def test_defaults_that_conflict_with_a_requests_schema_or_tools_yield(model):
    hello = {"messages": user("hi")}
    with serving(model, defaults={"stop": ["e"], "ignore_eos": True}) as url:
        [choice] = fetch(url, CHAT, hello | {"schema": ["yes"]})[1]["choices"]
        assert choice["message"]["content"] == "yes"
        assert fetch(url, CHAT, VALID[CHAT] | {"tools": [{"name": "f"}]})[0] == 200
        [choice] = fetch(url, CHAT, hello | {"schema": ["yes"], "stop": "e"})[1]["choices"]
        assert choice["message"]["content"] == "yes"


def test_instructions_share_one_message_with_a_leading_developer_message():
    turns = [{"role": "developer", "content": "B"}, *user("hi")]
    messages = ResponseBody(instructions="A", input=turns).messages()
    assert messages == [{"role": "developer", "content": "A\n\nB"}, *user("hi")]


def test_the_input_that_is_too_long_to_embed_is_named(folder):
    with pyengine.load(folder, threads=1, context_length=64) as model, serving(model) as url:
        error = fetch(url, EMBEDDINGS, {"input": ["a"] * 20 + ["long " * 64]})[1]["error"]
    assert error["code"] == "context_length_exceeded" and "Item 20" in error["message"]


def test_no_value_in_any_place_gives_a_500(url):
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    function = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
    messages = [
        *user([{"type": "text", "text": "hi"}]),
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "done"},
    ]
    tools = {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
    }
    items = [
        *user("hi"),
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "done"},
    ]
    unset = dict.fromkeys(pyengine.OPTIONS)
    bodies = [
        (CHAT, VALID[CHAT] | {"messages": messages} | tools),
        (CHAT, unset | VALID[CHAT] | {"schema": {"type": "object", "properties": {"a": {}}}}),
        (TEXT, unset | VALID[TEXT] | {"prompt": [[5, 6]]}),
        (
            RESPONSES,
            VALID[RESPONSES] | {"input": items, "tools": [{"type": "function", **function}]},
        ),
        (EMBEDDINGS, {"input": ["a"], "dimensions": 64}),
    ]
    custom = {"type": "custom", "name": "c", "format": {"syntax": "regex", "definition": "a"}}
    agent = {
        "tools": [{"type": "namespace", "name": "n", "tools": [custom]}],
        "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"name": "c"}]},
        "text": {"format": {"type": "text"}},
        "logit_bias": [[5, False]],
    }
    bodies.append((RESPONSES, VALID[RESPONSES] | agent))
    odd = [None, True, -1, 10**30, 1e400, "", "\0", [], [[]], [None], {}, {"a": []}, {"1": 1e400}]
    for path, body in bodies:
        for place in places(body):
            for value in odd if "max_" not in place[0] else [-2, ""]:
                status, answer = fetch(url, path, replaced(body, place, value))
                assert status in (200, 400, 422), (path, place, value, answer)


def places(value, path=()):
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield (*path, key)
        yield from places(value[key], (*path, key))


def replaced(value, place, new):
    if not place:
        return new
    copy = value.copy()
    copy[place[0]] = replaced(value[place[0]], place[1:], new)
    return copy
