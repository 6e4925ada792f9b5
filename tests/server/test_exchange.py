"""Many clients, clients that leave, a full queue, and the end of the process."""

import errno
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import pytest
from support.frontends import fetch, is_idle, metric, request, server_process, serving, wait_until

import pyengine
from pyengine.runtime import state

PATH = "/v1/completions"
HELLO = [{"role": "user", "content": "hi"}]
ENDLESS = {"prompt": "hi", "max_tokens": 2**17, "ignore_eos": True}


def text_of(response):
    *events, done = response.read().decode().removesuffix("\n\n").split("\n\n")
    assert done == "data: [DONE]"
    return "".join(json.loads(e.removeprefix("data: "))["choices"][0]["text"] for e in events)


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_work(url, stream):
    left = metric(url, "requests_total", path=PATH, status="499")
    with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
        connection.request("POST", PATH, json.dumps(ENDLESS | {"stream": stream, "n": 2}))
        wait_until(lambda: metric(url, "queue_size") == 2 and not is_idle())
    wait_until(is_idle, seconds=5)
    assert metric(url, "queue_size") == 0
    assert metric(url, "requests_total", path=PATH, status="499") == left + 1


def test_a_full_queue_says_when_to_retry(model):
    with serving(model, max_queue=1) as url:
        with (
            request(url, PATH, ENDLESS | {"stream": True}),
            request(url, PATH, {"prompt": "hi"}) as refused,
        ):
            assert (refused.status, refused.headers["Retry-After"]) == (429, "1")
            assert fetch(url, "/health") == (200, {"status": "ok"})
        wait_until(lambda: fetch(url, PATH, {"prompt": "hi"})[0] == 200)


@pytest.mark.parametrize(
    ("path", "body", "method"),
    [
        (PATH, {"prompt": "hi", "max_tokens": 1}, "generate_stream"),
        ("/v1/chat/completions", {"messages": HELLO, "max_tokens": 1}, "chat_stream"),
        ("/v1/responses", {"input": "hi", "max_tokens": 1}, "chat_stream"),
    ],
)
def test_others_are_answered_while_a_prompt_is_prepared(
    url, model, monkeypatch, path, body, method
):
    begun = threading.Event()
    allowed = threading.Event()
    prepare = getattr(model, method)

    def slowly(*arguments, **options):
        begun.set()
        assert allowed.wait(5)
        return prepare(*arguments, **options)

    monkeypatch.setattr(model, method, slowly)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(fetch, url, path, body)
        assert begun.wait(20) and fetch(url, "/health")[0] == 200
        allowed.set()
        assert answer.result()[0] == 200


def test_no_memory_is_a_503_and_the_server_goes_on(folder, monkeypatch):
    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with pyengine.load(folder, threads=1) as model, serving(model) as url:
        with monkeypatch.context() as patch:
            patch.setattr(state, "mmap", refuse)
            status, answer = fetch(url, PATH, {"prompt": "hi"})
        assert (status, answer["error"]["type"]) == (503, "server_error")
        assert fetch(url, PATH, {"prompt": "hi"})[0] == 200


def test_32_clients_get_what_each_gets_alone_while_a_third_leave(url, model):
    options = {"max_tokens": 24, "ignore_eos": True}
    prompts = {seed: "story " * (1 + seed % 20) for seed in range(96)}
    tokens = metric(url, "completion_tokens_total")

    def ask(seed):
        leaves = seed % 3 == 0
        body = (ENDLESS if leaves else options) | {"prompt": prompts[seed], "seed": seed}
        with request(url, PATH, body | {"stream": True}) as response:
            assert response.status == 200
            if not leaves:
                return text_of(response)
            assert all(response.readline() for _ in range(4))
            return None

    with ThreadPoolExecutor(32) as pool:
        texts = list(pool.map(ask, prompts))
    wait_until(lambda: metric(url, "queue_size") == 0)
    for seed in (seed for seed in prompts if seed % 3):
        assert texts[seed] == model.generate(prompts[seed], seed=seed, cache=False, **options).text
    assert metric(url, "completion_tokens_total") == tokens + 64 * 24


def test_sigterm_lets_replies_finish(folder, tmp_path, model):
    options = {"max_tokens": 1000, "ignore_eos": True, "seed": 0}
    with server_process(tmp_path, "-m", folder, PYENGINE_API_KEY="secret") as (process, url):
        assert fetch(url, "/v1/models")[0] == 401
        body = options | {"prompt": "hi", "stream": True}
        with request(url, PATH, body, {"Authorization": "Bearer secret"}) as response:
            process.send_signal(signal.SIGTERM)
            assert text_of(response) == model.generate("hi", **options).text
        assert (process.wait(20), process.stderr.read()) == (0, "")


def test_draining_has_a_deadline_and_tells_the_client(folder, tmp_path):
    with server_process(tmp_path, "-m", folder, "--drain-seconds", 1) as (process, url):
        with request(url, PATH, ENDLESS | {"stream": True}) as response:
            process.send_signal(signal.SIGTERM)
            assert b"shutting down" in response.read()
        assert process.wait(20) == 0
        assert "Traceback" not in process.stderr.read()


def test_a_wrong_path_is_named_with_the_right_base(url):
    status, body = fetch(url, "/chat/completions", {})
    assert status == 404
    assert body["error"]["message"].endswith(f"/chat/completions. A client's base URL is {url}/v1")


def test_an_empty_input_to_embed_is_named_by_its_place(url):
    status, body = fetch(url, "/v1/embeddings", {"input": ["a"] * 20 + [""]})
    assert status == 400 and "input.20 is empty" in body["error"]["message"]


def test_a_server_without_a_name_describes_its_model_under_any(model):
    with serving(model) as url:
        assert fetch(url, "/v1/models/any")[1]["id"] == model.info.name
