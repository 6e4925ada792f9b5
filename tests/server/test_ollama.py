"""Ollama's API on the wire. Expected replies come from the Python API."""

import json

import pytest
from support.frontends import fetch, request, serving
from support.models import CHATML

import pyengine

HELLO = [{"role": "user", "content": "hi"}]
OPTIONS = {"seed": 3, "num_predict": 12}
SAME = {"seed": 3, "max_tokens": 12}
COUNTS = ["total_duration", "load_duration", "prompt_eval_duration", "eval_duration"]


def lines(url, path, body):
    with request(url, path, {"options": OPTIONS} | body) as response:
        assert (response.status, response.headers["content-type"]) == (200, "application/x-ndjson")
        return [json.loads(line) for line in response]


def whole(url, path, body):
    status, answer = fetch(url, path, {"options": OPTIONS, "stream": False} | body)
    assert status == 200, answer
    return answer


def test_a_chat_streams_unless_told_not_to(url, model):
    reply = model.chat(HELLO, **SAME)
    body = {"model": "tiny:latest", "messages": HELLO}
    *pieces, last = lines(url, "/api/chat", body)
    assert "".join(piece["message"]["content"] for piece in pieces) == reply.text
    assert {piece["done"] for piece in pieces} == {False}
    assert last["message"] == {"role": "assistant", "content": ""}
    answer = whole(url, "/api/chat", body)
    assert answer["message"] == reply.message
    for end in (last, answer):
        assert (end["model"], end["done"], end["done_reason"]) == ("tiny:latest", True, "length")
        assert (end["prompt_eval_count"], end["eval_count"]) == (reply.usage.prompt_tokens, 12)
        assert all(type(end[name]) is int and end[name] > 0 for name in COUNTS)


def test_generate_uses_the_template_unless_it_is_raw(url, model):
    system = {"role": "system", "content": "Be brief."}
    body = {"prompt": "hi", "system": "Be brief."}
    first = whole(url, "/api/generate", body)
    assert first["response"] == model.chat([system, *HELLO], **SAME).text
    history = [system, *HELLO, {"role": "assistant", "content": first["response"]}, *HELLO]
    second = whole(url, "/api/generate", body | {"context": first["context"]})
    assert second["response"] == model.chat(history, **SAME).text
    raw = lines(url, "/api/generate", {"prompt": "hi", "raw": True})
    assert "".join(line["response"] for line in raw) == model.generate("hi", **SAME).text


def test_a_last_message_of_the_assistant_is_continued(url, model):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = model.chat(messages, continue_final_message=True, **SAME).text
    assert whole(url, "/api/chat", {"messages": messages})["message"]["content"] == expected


def test_fields_at_their_zero_values_and_the_runners_options_change_nothing(url, model):
    runner = {
        "num_ctx": 8.0,
        "top_k": 40.0,
        "num_keep": 5,
        "num_gpu": 0,
        "use_mmap": True,
        "num_thread": 8,
    }
    zeros = {"suffix": "", "system": "", "template": "", "format": "", "images": None}
    answer = whole(url, "/api/generate", zeros | {"prompt": "hi", "options": OPTIONS | runner})
    assert answer["response"] == model.chat("hi", **SAME).text


def test_format_and_logprobs(url, model):
    body = {"messages": HELLO, "format": "json", "logprobs": True, "top_logprobs": 2}
    answer = whole(url, "/api/chat", body)
    reply = model.chat(HELLO, schema={"type": "object"}, logprobs=2, **SAME)
    assert answer["message"]["content"] == reply.text
    assert [each["logprob"] for each in answer["logprobs"]] == [e.logprob for e in reply.logprobs]


def test_thinking_comes_apart_and_can_be_turned_off(folder):
    template = CHATML + "{{ '<think>' if enable_thinking is not false else '<think></think>' }}"
    with pyengine.load(folder, threads=1, chat_template=template) as model, serving(model) as url:
        thought = model.chat(HELLO, **SAME).reasoning
        pieces = lines(url, "/api/chat", {"messages": HELLO, "think": True})
        assert thought == "".join(piece["message"].get("thinking", "") for piece in pieces)
        assert whole(url, "/api/generate", {"prompt": "hi", "think": "low"})["thinking"] == thought
        plain = whole(url, "/api/chat", {"messages": HELLO, "think": False})["message"]
        assert plain["content"] and "thinking" not in plain


def test_a_long_chat_loses_its_oldest_turns_unless_truncate_is_off(folder):
    turn = [{"role": "user", "content": "x y " * 20}, {"role": "assistant", "content": "z"}]
    body = {"messages": turn * 9 + HELLO}
    with pyengine.load(folder, threads=1, context_length=256) as model, serving(model) as url:
        assert whole(url, "/api/chat", body)["prompt_eval_count"] < 256
        assert fetch(url, "/api/chat", body | {"truncate": False})[0] == 400


@pytest.mark.parametrize(
    ("path", "body", "status", "cause"),
    [
        ("/api/chat", {"model": "other", "messages": HELLO}, 404, "'tiny'"),
        ("/api/show", {"name": "other"}, 404, "'tiny'"),
        ("/api/chat", {"messages": HELLO, "format": "yaml"}, 400, "format"),
        ("/api/chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("/api/chat", {"messages": HELLO, "options": {"mirostat": 2}}, 400, "mirostat"),
        ("/api/generate", {"prompt": "a", "suffix": "b"}, 400, "suffix"),
        ("/api/generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("/api/generate", {"prompt": "a", "context": [1, 2, 3000]}, 400, "context"),
        ("/api/generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "raw"),
        ("/api/pull", {"model": "other"}, 501, "not offered"),
        ("/api/nothing", {}, 404, "/api/nothing"),
    ],
)
def test_an_error_is_one_string(url, path, body, status, cause):
    got, answer = fetch(url, path, body)
    assert got == status and isinstance(answer["error"], str) and cause in answer["error"]


def test_a_failure_in_a_stream_is_its_last_line(url, monkeypatch):
    async def fail(exchange, stream):
        raise MemoryError("none is left")

    monkeypatch.setattr("pyengine.server.exchange.Exchange.finish", fail)
    *_, last = lines(url, "/api/chat", {"messages": HELLO})
    assert last == {"error": "out of memory: none is left"}


@pytest.mark.parametrize("path", ["/api/tags", "/api/ps", "/api/version", "/markdown"])
def test_the_same_checks_guard_it(model, path):
    key = {"Authorization": "Bearer secret"}
    body = {"markdown": "a"} if path == "/markdown" else None
    with serving(model, api_key="secret") as url:
        assert fetch(url, path, body)[0] == 401
        assert fetch(url, path, body, key | {"Origin": "http://other.example"})[0] == 403
        assert fetch(url, path, body, key | {"Host": "other.example"})[0] == 403
        assert fetch(url, path, body, key)[0] == 200
