"""No client can learn what another sent, or keep the others from being answered."""

import json
import shutil
import signal
import socket
import sys
import tracemalloc
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from support.frontends import (
    events,
    fetch,
    is_idle,
    metric,
    request,
    server_process,
    serving,
    wait_until,
)

import pyengine

CHAT = "/v1/chat/completions"
TEXT = "/v1/completions"
RESPONSES = "/v1/responses"
EMBEDDINGS = "/v1/embeddings"
ENDLESS = {"prompt": "hi", "max_tokens": 2**17, "ignore_eos": True}
MANY_TEXTS = {"input": ["a long text " * 150] * 2000}
BRIEF = {"prompt": "hi", "max_tokens": 1}


def cached_tokens(url, path, text, labels=(), headers=()):
    prompt = {
        CHAT: {"messages": [{"role": "user", "content": text}]},
        TEXT: {"prompt": text},
        RESPONSES: {"input": text},
    }[path]
    usage = fetch(url, path, prompt | {"max_tokens": 1} | dict(labels), headers)[1]["usage"]
    return usage.get("prompt_tokens_details", usage.get("input_tokens_details"))["cached_tokens"]


@contextmanager
def unread(url, path, body):
    """A request whose answer is never read."""
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", path, json.dumps(body))
        yield


def connect(url):
    address = urlsplit(url)
    return socket.create_connection((address.hostname, address.port), timeout=20)


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES])
@pytest.mark.parametrize("preamble", ["", "Some notes on the house. " * 3])
def test_a_door_code_cannot_be_guessed_digit_by_digit(url, path, preamble):
    opening = f"{preamble}My door code is "
    cached_tokens(url, path, opening + "738291, as you know.")
    for known in ("", "7", "73"):
        counts = {cached_tokens(url, path, f"{opening}{known}{digit}?") for digit in range(10)}
        assert len(counts) == 1


def test_an_embedded_text_leaves_nothing_to_find(url):
    secret = "An embedded secret. " * 20
    assert fetch(url, EMBEDDINGS, {"input": secret})[0] == 200
    assert cached_tokens(url, TEXT, secret) == 0


@pytest.mark.parametrize(
    "name", ["Authorization", "user", "safety_identifier", "prompt_cache_key", "cache_salt"]
)
def test_clients_that_differ_in_a_key_or_label_share_nothing(url, name):
    def ask(client):
        identity = {"headers" if name == "Authorization" else "labels": {name: client}}
        return cached_tokens(url, CHAT, "A long shared story. " * 20, **identity)

    assert [ask("A"), ask("B")] == [0, 0]
    assert ask("A") > 64


def test_a_label_counts_inside_extra_body_too(url):
    story = "A wrapped story. " * 20
    counts = [cached_tokens(url, TEXT, story, {"extra_body": {"user": name}}) for name in "AB"]
    assert counts == [0, 0]


def test_a_client_cannot_name_anothers_scope(url, model):
    story = "A story from Python. " * 20
    model.generate(story, max_tokens=1, cache_scope="python")
    assert cached_tokens(url, TEXT, story, {"cache_scope": "python"}) == 0


def test_a_chats_next_turn_resumes(url):
    messages = [{"role": "user", "content": "A first turn"}]
    first = fetch(url, CHAT, {"messages": messages, "schema": ["Yes."], "user": "resumer"})[1]
    messages += [first["choices"][0]["message"], {"role": "user", "content": "A second"}]
    second = fetch(url, CHAT, {"messages": messages, "max_tokens": 1, "user": "resumer"})[1]
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["prompt_tokens"]


def test_a_changed_file_is_a_503_for_requests_and_health(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    with pyengine.load(copy, threads=1) as model, serving(model) as url:
        with request(url, TEXT, ENDLESS | {"stream": True}) as under_way:
            with (copy / "model.safetensors").open("ab") as file:
                file.write(b"more")
            assert b'"model_changed"' in under_way.read()
        for path, body in [("/health", None), (TEXT, BRIEF), (EMBEDDINGS, {"input": "hi"})]:
            status, answer = fetch(url, path, body)
            assert (status, answer["error"]["code"]) == (503, "model_changed")
            assert str(copy) not in answer["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (EMBEDDINGS, MANY_TEXTS),
        (TEXT, {"prompt": [5] * 200_000, "echo": True, "logprobs": 1, "max_tokens": 0}),
        (TEXT, ENDLESS | {"n": 64}),
    ],
)
def test_long_work_takes_turns_and_stops_when_its_client_leaves(url, path, body):
    with unread(url, path, body):
        wait_until(lambda: metric(url, "queue_size") > 0 and not is_idle())
        assert fetch(url, TEXT, BRIEF)[0] == 200
        assert metric(url, "queue_size") > 0
    wait_until(lambda: metric(url, "queue_size") == 0 and is_idle(), seconds=5)


def test_sigterm_ends_a_server_that_is_embedding(folder, tmp_path):
    with server_process(tmp_path, "-m", folder, "--drain-seconds", 1) as (process, url):
        with unread(url, EMBEDDINGS, MANY_TEXTS):
            wait_until(lambda: metric(url, "queue_size") == 1)
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
        assert "Traceback" not in process.stderr.read()


def test_sigterm_ends_a_server_whose_client_has_stopped_reading(folder, tmp_path):
    body = ENDLESS | {"stream": True, "logprobs": 100, "max_tokens": 4000}
    with server_process(tmp_path, "-m", folder, "--drain-seconds", 4) as (process, url):
        with unread(url, TEXT, body):
            wait_until(lambda: metric(url, "queue_size") == 1)
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 0
        assert "Traceback" not in process.stderr.read()


def test_the_server_can_cap_every_reply(model):
    with serving(model, max_reply_tokens=5) as url:
        for asked, given in [(100, 5), (-1, 5), (3, 3)]:
            completion = fetch(url, TEXT, ENDLESS | {"max_tokens": asked})[1]
            assert completion["usage"]["completion_tokens"] == given
            assert completion["choices"][0]["finish_reason"] == "length"


def test_choices_beyond_one_round_keep_their_order_and_seeds(url, model):
    options = {"max_tokens": 5, "ignore_eos": True}
    body = options | {"prompt": ["a", "b"], "n": 9, "seed": 0}
    expected = [model.generate(p, seed=seed, **options).text for p in "ab" for seed in range(9)]
    assert [choice["text"] for choice in fetch(url, TEXT, body)[1]["choices"]] == expected
    texts = [""] * 18
    for [choice] in (chunk["choices"] for chunk in events(url, TEXT, body)):
        texts[choice["index"]] += choice["text"]
    assert texts == expected


@pytest.mark.parametrize("stream", [False, True])
def test_memory_does_not_grow_with_the_number_of_choices(url, stream):
    def peak(choices):
        body = {"messages": [{"role": "user", "content": "hi"}], "n": choices, "stream": stream}
        body |= {"max_tokens": 20, "ignore_eos": True, "top_logprobs": 20, "cache": False}
        tracemalloc.start()
        try:
            with request(url, CHAT, body) as response:
                assert response.status == 200
                while response.read(2**16):
                    pass
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    assert peak(64) < 2 * peak(16)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_many_choices_with_logprobs_stay_within_the_memory_limit(folder, tmp_path):
    body = {"messages": [{"role": "user", "content": "hi"}], "n": 16, "top_logprobs": 20}
    body |= {"max_tokens": 600, "ignore_eos": True}
    with server_process(tmp_path, "-m", folder, "--memory-limit", "150MB") as (process, url):
        status, completion = fetch(url, CHAT, body)
        peak = Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
    assert (status, completion["usage"]["completion_tokens"]) == (200, 16 * 600)
    assert int(peak) * 1024 < 150e6


def test_long_choices_with_logprobs_run_one_by_one(url):
    with unread(url, TEXT, ENDLESS | {"n": 16, "logprobs": 20}):
        wait_until(lambda: metric(url, "queue_size") > 0)
        assert metric(url, "queue_size") == 1
    wait_until(lambda: metric(url, "queue_size") == 0)


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"GET /hea",
        b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{",
    ],
)
def test_a_connection_without_a_whole_request_is_closed_in_time(model, sent):
    with serving(model, client_timeout=1) as url, connect(url) as silent:
        silent.sendall(sent)
        with suppress(ConnectionResetError):
            assert silent.recv(1) == b""


def test_only_a_client_that_stops_reading_loses_its_place(model):
    with (
        serving(model, client_timeout=1, max_queue=2) as url,
        unread(url, TEXT, ENDLESS),  # it has nothing to read yet
        unread(url, TEXT, ENDLESS | {"stream": True, "logprobs": 100}),
    ):
        wait_until(lambda: metric(url, "requests_total", path=TEXT, status="499"), seconds=90)
        assert metric(url, "queue_size") == 1
        assert fetch(url, TEXT, BRIEF)[0] == 200


@pytest.mark.skipif(sys.platform == "win32", reason="needs ulimit")
def test_silent_connections_block_nobody_and_fill_no_log(folder, tmp_path):
    few_descriptors = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh"]
    flags = ["-m", folder, "--client-timeout", 1000]
    with server_process(tmp_path, *flags, launcher=few_descriptors) as (process, url):
        with ExitStack() as connections:
            stream = connections.enter_context(request(url, TEXT, ENDLESS | {"stream": True}))
            for _ in range(200):
                connections.enter_context(connect(url))
            assert fetch(url, "/health")[0] == fetch(url, TEXT, BRIEF)[0] == 200
            assert metric(url, "queue_size") == 1 and stream.readline()
        process.send_signal(signal.SIGTERM)
        assert (process.wait(20), process.stderr.read()) == (0, "")


def test_half_sent_bodies_are_bounded_and_keep_no_small_one_out(model):
    head = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100000\r\n\r\n"
    large = json.dumps(BRIEF).encode().ljust(100_000)
    with serving(model, max_body_bytes=100_000) as url:
        with ExitStack() as connections:
            for _ in range(16):
                connections.enter_context(connect(url)).sendall(head + large[:-1])
            assert fetch(url, TEXT, BRIEF)[0] == 200
            wait_until(lambda: fetch(url, TEXT, large)[0] == 429)
        wait_until(lambda: fetch(url, TEXT, large)[0] == 200)
