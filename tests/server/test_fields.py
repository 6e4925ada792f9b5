"""What clients send has the effect of the Python API's option, or none if it is a hint."""

import json
import re

import numpy as np
import pytest
from support.frontends import events, fetch, serving
from support.models import CHATML

import pyengine

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
HI = [{"role": "user", "content": "hi"}]
PLAIN = {"max_tokens": 30, "seed": 1}
SEVEN = {"enum": [7]}
SWITCH = {"properties": {"on": {"const": 1}}, "required": ["on"], "additionalProperties": False}
ONE_CALL = {"max_tokens": 200, "parallel_tool_calls": False}


def answer(url, path, body):
    status, answer = fetch(url, path, body)
    assert status == 200, answer
    return answer


def choice(url, fields):
    return answer(url, CHAT, {"messages": HI} | PLAIN | fields)["choices"][0]


def function(name):
    return {"type": "function", "function": {"name": name, "parameters": SWITCH}}


@pytest.fixture
def histories(model, monkeypatch):
    """The text of each prompt that the server has the model read."""
    prompts = []
    chat_stream = model.chat_stream

    def record(messages, **options):
        prompts.append(model.detokenize(model.render(messages, **options)))
        return chat_stream(messages, **options)

    monkeypatch.setattr(model, "chat_stream", record)
    return prompts


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"n_predict": 3}, {"max_tokens": 3}),
        ({"max_completion_tokens": 3}, {"max_tokens": 3}),
        ({"options": {"num_predict": 3, "num_ctx": 512}}, {"max_tokens": 3}),
        ({"top_k": -1}, {"top_k": 0}),
        ({"repetition_penalty": 50}, {"repeat_penalty": 50}),
        ({"stop": ["", *"aeiou"]}, {"stop": list("aeiou")}),
        ({"logit_bias": [[70, 100], [71, False]]}, {"logit_bias": {70: 100}}),
        ({"guided_json": json.dumps(SEVEN)}, {"schema": SEVEN}),
        ({"json_schema": SEVEN, "response_format": {"type": "text"}}, {"schema": SEVEN}),
        ({"response_format": {"type": "json_object", "schema": SEVEN}}, {"schema": SEVEN}),
        ({"structured_outputs": {"choice": ["yes"]}}, {"schema": ["yes"]}),
        ({"grammar": 'root ::= "yes"'}, {"schema": ["yes"]}),
        ({"guided_regex": r"^a/b\/c\.$"}, {"schema": ["a/b/c."]}),
    ],
)
def test_another_spelling_gives_the_reply_of_our_option(url, model, fields, options):
    expected = model.chat(HI, **PLAIN | options).text
    assert expected != model.chat(HI, **PLAIN).text
    assert choice(url, fields)["message"]["content"] == expected


def test_minus_one_means_no_limit_and_no_seed(url):
    endless = {"prompt": "hi", "max_tokens": -1, "schema": ["x" * 40]}
    assert answer(url, TEXT, endless)["choices"][0]["text"] == "x" * 40
    unseeded = {"seed": -1, "ignore_eos": True}
    assert choice(url, unseeded) != choice(url, unseeded)


def test_hints_and_settings_that_are_off_change_nothing(url, caplog):
    fields = {
        "verbosity": "low", "service_tier": "flex", "store": True, "prompt_cache_retention": "24h",
        "prediction": {"type": "content", "content": "x"}, "metadata": {"a": "b"}, "stop": "",
        "stream_options": {"include_obfuscation": True}, "reasoning": {"summary": "auto"},
        "modalities": ["text"], "mirostat_mode": 0, "mirostat_tau": 5.0, "typical_p": 1.0,
        "min_tokens": 0, "grammar": "", "skip_special_tokens": True, "add_generation_prompt": True,
        "tools": [], "tool_choice": "auto", "logprobs": False, "top_logprobs": 0, "chat_id": "1",
    }  # fmt: skip
    assert choice(url, fields) == choice(url, fields) == choice(url, {})
    [warning] = caplog.messages
    assert "chat_id" in warning


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"chat_template_kwargs": {"enable_thinking": False}}, "False "),
        ({"reasoning_effort": "none"}, "False "),
        ({"reasoning_effort": "low"}, "True low"),
        ({"reasoning": {"effort": "high", "summary": "auto"}}, "True high"),
        ({"thinking": {"type": "disabled"}}, "False "),
        ({"think": True}, "True "),
        ({"reasoning_effort": "low", "template_args": {"enable_thinking": False}}, "False low"),
    ],
)
def test_thinking_fields_reach_the_template(folder, fields, variables):
    template = "{{ enable_thinking }} {{ reasoning_effort }}" + CHATML
    with pyengine.load(folder, threads=1, chat_template=variables + CHATML) as model:
        expected = model.chat(HI, **PLAIN, logprobs=0).logprobs
    with pyengine.load(folder, threads=1, chat_template=template) as model, serving(model) as url:
        entries = choice(url, fields | {"logprobs": True})["logprobs"]["content"]
    assert [entry["logprob"] for entry in entries] == [entry.logprob for entry in expected]


@pytest.mark.parametrize(
    "fields", [{"continue_final_message": True}, {"add_generation_prompt": False}]
)
def test_a_started_message_is_continued(url, model, fields):
    messages = [*HI, {"role": "assistant", "content": "Well,"}]
    expected = model.chat(messages, continue_final_message=True, **PLAIN)
    completion = answer(url, CHAT, {"messages": messages} | PLAIN | fields)
    assert completion["choices"][0]["message"]["content"] == expected.text
    assert completion["usage"]["prompt_tokens"] == expected.usage.prompt_tokens


@pytest.mark.parametrize("name", ["a", "b"])
def test_only_an_allowed_tool_is_called(url, name):
    tools = [function("a"), function("b"), {"type": "web_search"}]
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": name}}]}
    nested = {"type": "allowed_tools", "allowed_tools": allowed}
    message = choice(url, ONE_CALL | {"tools": tools, "tool_choice": nested})["message"]
    assert [call["function"]["name"] for call in message["tool_calls"]] == [name]
    flat = {"type": "allowed_tools", "mode": "required", "tools": [{"name": name}]}
    body = ONE_CALL | {"input": "hi", "tools": tools, "tool_choice": flat}
    assert [item["name"] for item in answer(url, RESPONSES, body)["output"]] == [name]


def test_the_older_functions_make_a_round_trip(url, histories):
    asked = {"functions": [function("a")["function"]], "max_tokens": 200}
    called = choice(url, asked | {"function_call": {"name": "a"}})
    call = {"name": "a", "arguments": '{"on": 1}'}
    assert (called["finish_reason"], called["message"]["function_call"]) == ("function_call", call)
    chunks = events(url, CHAT, asked | {"messages": HI, "function_call": {"name": "a"}})
    assert chunks[-2]["choices"][0]["delta"] == {"function_call": call}
    result = {"role": "function", "name": "a", "content": "it is on"}
    choice(url, asked | {"messages": [*HI, called["message"], result], "max_tokens": 1})
    assert '{"on": 1}' in histories[-1] and "it is on" in histories[-1]


def test_a_custom_tool_of_a_chat_makes_a_round_trip(url, histories):
    form = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "ls|pwd"}}
    tools = [{"type": "custom", "custom": {"name": "sh", "format": form}}]
    forced = {"tools": tools, "tool_choice": {"type": "custom", "custom": {"name": "sh"}}}
    message = choice(url, ONE_CALL | forced)["message"]
    [call] = message["tool_calls"]
    assert call["custom"] in ({"name": "sh", "input": "ls"}, {"name": "sh", "input": "pwd"})
    result = {"role": "tool", "tool_call_id": call["id"], "content": "done"}
    choice(url, {"tools": tools, "messages": [*HI, message, result], "max_tokens": 1})
    assert json.dumps({"input": call["custom"]["input"]}) in histories[-1]


def test_a_coding_agents_turns(url, histories):
    lark = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    find = {"type": "function", "name": "find", "parameters": SWITCH, "defer_loading": False}
    body = ONE_CALL | {
        "instructions": "Help.",
        "input": HI,
        "tools": [
            {"type": "web_search", "external_web_access": False},
            {"type": "custom", "name": "apply_patch", "format": lark},
            {"type": "namespace", "name": "notes", "description": "Notes.", "tools": [find]},
        ],
        "tool_choice": "required",
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content", "web_search_call.action.sources"],
        "text": {"verbosity": "low"},
        "client_metadata": {"installation": "1"},
        "prompt_cache_key": "session",
        "store": False,
    }
    [call] = answer(url, RESPONSES, body)["output"]
    assert (call["type"], call["namespace"], call["name"]) == ("function_call", "notes", "find")

    picture = {"type": "input_image", "image_url": "data:image/png;base64,"}
    output = [{"type": "input_text", "text": "a note"}, picture]
    history = [
        *HI,
        {"type": "reasoning", "summary": [], "encrypted_content": "opaque"},
        {"type": "web_search_call", "status": "completed", "action": {"query": "kites"}},
        {"type": "local_shell_call", "call_id": "1", "action": {"command": ["uptime"]}},
        {"type": "local_shell_call_output", "call_id": "1", "output": "3 days"},
        {"type": "custom_tool_call", "call_id": "2", "name": "apply_patch", "input": "Add File"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "patched"},
        call,
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Not that."}]},
        {"type": "function_call_output", "call_id": call["call_id"], "output": output},
    ]
    answer(url, RESPONSES, body | {"input": history, "max_tokens": 1})
    said = "kites.*uptime.*3 days.*Add File.*patched.*Not that.*notes.find.*a note.*input_image"
    assert re.search(said, histories[-1], re.DOTALL)


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_gives_the_logprobs_of_the_prompt(url, model, max_tokens):
    ids = model.tokenize("Ice is frozen water")
    logits = model.logits(ids).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(axis=1, keepdims=True)))[:-1]
    body = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "temperature": 0}
    choices = answer(url, TEXT, body | {"prompt": [ids, ids[:1]]})["choices"]
    logprobs = choices[0]["logprobs"]
    assert {len(column) for column in logprobs.values()} == {len(ids) + max_tokens}
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    scored = slice(1, len(ids))
    chosen = expected[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(logprobs["token_logprobs"][scored], chosen, atol=1e-5)
    best = [max(top.values()) for top in logprobs["top_logprobs"][scored]]
    np.testing.assert_allclose(best, expected.max(axis=1), atol=1e-5)
    for token, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert choices[0]["text"].startswith(token, offset)
    assert len(choices[1]["logprobs"]["tokens"]) == 1 + max_tokens

    body["prompt"] = "Ice is frozen water"
    assert answer(url, TEXT, body)["choices"][0] == choices[0]
    parts = [chunk["choices"][0]["logprobs"] for chunk in events(url, TEXT, body)]
    streamed = [value for part in parts if part for value in part["token_logprobs"]]
    assert streamed == logprobs["token_logprobs"]


def test_an_end_token_after_an_echo_has_its_logprob(url, folder):
    """lm-eval drops the last entry as the generated token's."""
    end = min(pyengine.load_tokenizer(folder).end_tokens)
    body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 1}
    [ended] = answer(url, TEXT, body | {"logit_bias": {end: 100}})["choices"]
    assert len(ended["logprobs"]["token_logprobs"]) == 4


def test_dimensions_keep_the_first_values_at_length_one(url, model):
    [item] = answer(url, "/v1/embeddings", {"input": "a kite", "dimensions": 8})["data"]
    first = model.embed("a kite")[:8]
    np.testing.assert_allclose(item["embedding"], first / np.linalg.norm(first), atol=1e-6)


@pytest.mark.parametrize("as_call", [False, True])
def test_a_reply_that_fails_its_check_is_an_error(url, as_call):
    # Nothing fits, but only the check can tell: a grammar has no back-references.
    text = {"type": "string", "maxLength": 1, "pattern": r"^(a)\1$"}
    schema = SWITCH | {"type": "object", "properties": {"on": text}}
    forced = {"tools": [{"name": "f", "parameters": schema}], "tool_choice": "required"}
    asked = ONE_CALL | (forced if as_call else {"schema": schema})
    for path, body in [(CHAT, {"messages": HI}), (RESPONSES, {"input": "hi"})]:
        status, refusal = fetch(url, path, body | asked)
        assert (status, refusal["error"]["code"]) == (422, "invalid_reply")
        assert "pattern" in refusal["error"]["message"]
        sent = json.dumps(events(url, path, body | asked))
        assert '"invalid_reply"' in sent
        assert not re.search(r'"tool_calls"|"function_call"|"stop"|"completed"', sent)


def test_a_request_that_offers_http2_is_answered_without_a_warning_each_time(url, caplog):
    """Java's HttpClient sends these headers with every request."""
    headers = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": ""}
    body = json.dumps({"messages": HI} | PLAIN).encode()
    for _ in range(3):
        assert fetch(url, CHAT, iter([body]), headers)[1]["choices"] == [choice(url, {})]
    assert len(caplog.messages) == len(set(caplog.messages))
