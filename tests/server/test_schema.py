"""The server against the `openai` package's types: each field sent, and each byte that returns."""

from typing import get_type_hints

import numpy as np
import pytest
from openai import types
from openai.types import chat, responses
from openai.types.shared import ErrorObject
from pydantic import TypeAdapter
from support.frontends import events, fetch, serving
from support.models import CHATML
from support.runtime import script

import pyengine

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
RESPONSES, EMBEDDINGS = "/v1/responses", "/v1/embeddings"
MESSAGES = [{"role": "user", "content": "hi"}]
VALID = {
    CHAT: {"messages": MESSAGES, "max_completion_tokens": 60, "seed": 1},
    TEXT: {"prompt": "hi", "max_tokens": 60, "seed": 1},
    RESPONSES: {"input": "hi", "max_output_tokens": 60, "seed": 1},
    EMBEDDINGS: {"input": "hi"},
}
PARAMETERS = {
    CHAT: chat.completion_create_params.CompletionCreateParamsStreaming,
    TEXT: types.completion_create_params.CompletionCreateParamsStreaming,
    RESPONSES: responses.response_create_params.ResponseCreateParamsStreaming,
    EMBEDDINGS: types.EmbeddingCreateParams,
}
WHOLE = {
    CHAT: TypeAdapter(chat.ChatCompletion),
    TEXT: TypeAdapter(types.Completion),
    RESPONSES: TypeAdapter(responses.Response),
    EMBEDDINGS: TypeAdapter(types.CreateEmbeddingResponse),
}
CHUNK = WHOLE | {
    CHAT: TypeAdapter(chat.ChatCompletionChunk),
    RESPONSES: TypeAdapter(responses.ResponseStreamEvent),
}
FUNCTION = {"name": "f", "parameters": {"properties": {"on": {"const": 1}}, "required": ["on"]}}
SAY = {
    "type": "custom",
    "name": "say",
    "format": {"type": "grammar", "syntax": "regex", "definition": "hi"},
}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
THINKING = CHATML + "{{ '<think>' if enable_thinking is not false else '<think></think>' }}"


def whole(url, path, change):
    status, answer = fetch(url, path, VALID[path] | change)
    assert status == 200, answer
    return WHOLE[path].validate_python(answer, strict=True)


def streamed(url, path, change):
    chunks = events(url, path, VALID[path] | change)
    for chunk in chunks if path == TEXT else ():
        # The client's type demands a finish reason of every chunk, though only the last has one.
        for choice in chunk["choices"]:
            choice["finish_reason"] = choice["finish_reason"] or "stop"
    return [CHUNK[path].validate_python(chunk, strict=True) for chunk in chunks]


@pytest.mark.parametrize("path", VALID)
def test_no_parameter_is_passed_over(url, path):
    """A value that fits no parameter can be accepted only by not being read."""
    for name in get_type_hints(PARAMETERS[path]):
        unfit = 0.5 if name == "context_management" else [[[0.5]]]  # that hint may be any list
        status, answer = fetch(url, path, VALID[path] | {name: unfit})
        assert status == 400, name
        error = ErrorObject.model_validate(answer["error"], strict=True)
        assert (error.type, error.param) == ("invalid_request_error", name)


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 2}, {"top_p": 0.1}, {"seed": 2}, {"presence_penalty": -2},
        {"frequency_penalty": -2}, {"logit_bias": {"70": 100}}, {"stop": list("aeiou")},
    ],
)  # fmt: skip
def test_a_sampling_parameter_changes_the_reply_as_it_does_in_python(url, model, option):
    plain = {"max_tokens": 60, "seed": 1}
    reply = model.chat("hi", **plain | option)
    text = model.generate("hi", **plain | option)
    assert reply.text != model.chat("hi", **plain).text
    assert whole(url, CHAT, option).choices[0].message.content == reply.text
    assert whole(url, RESPONSES, option).output_text == reply.text
    assert whole(url, TEXT, option).choices[0].text == text.text


@pytest.mark.parametrize(
    ("path", "change"),
    [
        (CHAT, {"n": 2, "logprobs": True, "top_logprobs": 2}),
        (CHAT, {"max_completion_tokens": 0, "stream_options": {"include_usage": True}}),
        (CHAT, {"tools": [{"type": "function", "function": FUNCTION}], **ONE_CALL}),
        (CHAT, {"response_format": {"type": "json_object"}}),
        (TEXT, {"prompt": ["a", "b"], "logprobs": 2, "stream_options": {"include_usage": True}}),
        (TEXT, {"prompt": [5, 6], "echo": True, "max_tokens": 0}),
        (RESPONSES, {"top_logprobs": 2, "truncation": "auto", "metadata": {"a": "b"}}),
        (RESPONSES, {"max_output_tokens": 0, "instructions": "Help.", "user": "me"}),
        (RESPONSES, {"tools": [{"type": "function", **FUNCTION}], **ONE_CALL}),
        (
            RESPONSES,
            {
                "tools": [{"type": "namespace", "name": "n", "description": "", "tools": [SAY]}],
                **ONE_CALL,
            },
        ),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": {"const": 1}}}}),
    ],
)
def test_replies_and_chunks_fit_the_clients_types(url, path, change):
    assert whole(url, path, change).model == "tiny"
    assert len(streamed(url, path, change)) >= 2


def test_embeddings_and_models_fit_the_clients_types(url):
    assert len(whole(url, EMBEDDINGS, {}).data[0].embedding) == 64
    [card] = fetch(url, "/v1/models")[1]["data"]
    assert types.Model.model_validate(card, strict=True).id == "tiny"


def test_a_response_repeats_its_settings(url):
    form = {"type": "json_schema", "name": "one", "schema": {"const": 1}}
    asked = {"text": {"format": form}, "temperature": 0.5, "top_p": 0.5, "truncation": "auto"}
    assert asked.items() <= fetch(url, RESPONSES, VALID[RESPONSES] | asked)[1].items()


def test_chunks_before_the_usage_have_a_null_one(url):
    *chunks, last = events(url, CHAT, VALID[CHAT] | {"stream_options": {"include_usage": True}})
    assert {chunk["usage"] for chunk in chunks} == {None} and last["usage"]["total_tokens"]


def test_a_completions_alternatives_include_the_chosen_token(url):
    logprobs = whole(url, TEXT, {"logprobs": 0}).choices[0].logprobs
    chosen = zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    assert logprobs.top_logprobs == [{token: logprob} for token, logprob in chosen] != []


@pytest.mark.parametrize("count", [0, 1, 300])
def test_the_limit_the_usage_and_the_logprobs_agree(url, count):
    asked = {"max_completion_tokens": count, "ignore_eos": True, "logprobs": True}
    completion = whole(url, CHAT, asked)
    [choice] = completion.choices
    assert completion.usage.completion_tokens == len(choice.logprobs.content) == count
    assert choice.finish_reason == "length"


@pytest.mark.parametrize(("most", "text"), [(3, "a\ufffd"), (6, "a🙂b")])
def test_an_emoji_is_streamed_whole_beside_its_bytes(url, model, monkeypatch, most, text):
    script(monkeypatch, model.tokenize("a🙂b"))
    asked = {"max_completion_tokens": most, "logprobs": True}
    choices = [chunk.choices[0] for chunk in streamed(url, CHAT, asked)]
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert whole(url, CHAT, asked).choices[0].message.content == text
    entries = [entry for choice in choices if choice.logprobs for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in entries) == "a🙂b".encode()[:most]


def test_reasoning_is_counted_and_its_effort_leaves_other_variables_alone(folder):
    with (
        pyengine.load(folder, threads=1, chat_template="{{ motto }}" + THINKING) as model,
        serving(model, defaults={"template_args": {"motto": "Be brief."}}) as url,
    ):
        usage = whole(url, CHAT, {}).usage
        assert usage.completion_tokens_details.reasoning_tokens == usage.completion_tokens > 0
        assert streamed(url, RESPONSES, {})[-1].response.output[0].type == "reasoning"
        for motto, change in [("Be brief.", {}), ("Go.", {"template_args": {"motto": "Go."}})]:
            prompt = model.render("hi", template_args={"motto": motto, "enable_thinking": False})
            usage = whole(url, CHAT, change | {"reasoning_effort": "none"}).usage
            assert usage.prompt_tokens == len(prompt)


def test_a_request_can_turn_the_servers_defaults_off(model):
    with serving(model, defaults={"schema": ["yes"], "logprobs": 0}) as url:
        [choice] = whole(url, CHAT, {}).choices
        assert choice.message.content == "yes" and choice.logprobs
        [choice] = whole(
            url, CHAT, {"response_format": {"type": "text"}, "logprobs": False}
        ).choices
        assert choice.message.content != "yes" and not choice.logprobs
    with serving(model, defaults={"tools": [FUNCTION]}) as url:
        assert whole(url, RESPONSES, {"tools": []}).usage.input_tokens == len(model.render("hi"))


def test_a_failure_in_a_stream_is_an_error_event(folder):
    checkpoint = pyengine.open_checkpoint(folder)
    damaged = checkpoint.with_state_dict({"model.norm.weight": np.full(64, np.nan, np.float32)})
    with pyengine.load(damaged, threads=1) as model, serving(model) as url:
        *before, error, failed = streamed(url, RESPONSES, {})
    assert (error.type, error.sequence_number) == ("error", len(before))
    assert "the model failed" in error.message
    assert (failed.type, failed.response.error.message) == ("response.failed", error.message)
