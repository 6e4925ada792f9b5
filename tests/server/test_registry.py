"""Several models: their names, their turns in memory, and their shares of the budget."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from functools import partial
from http.client import HTTPConnection

import pytest
from support.frontends import fetch, metric, request, server_process, serving, wait_until
from support.models import tiny_model

import pyengine
from pyengine.cli import main
from pyengine.server.registry import Registry
from pyengine.server.served import Served
from pyengine.server.shares import SERVER_BYTES, Need, Source, divide, share_out

PATH = "/v1/completions"
SHORT = {"prompt": "hi", "max_tokens": 8, "seed": 0, "ignore_eos": True}
ENDLESS = {"prompt": "hi", "max_tokens": 2**17, "ignore_eos": True, "stream": True}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("several")
    return {
        name: tiny_model("llama", root / name, seed=seed, max_position_embeddings=2**18)
        for seed, name in enumerate("abc")
    }


@pytest.fixture(scope="module")
def alone(folders):
    def text(folder):
        with pyengine.load(folder, threads=1) as model:
            return model.generate(**SHORT).text

    return {name: text(folder) for name, folder in folders.items()}


@contextmanager
def with_room_for(count, folders):
    models = [
        Served(name, pyengine.inspect(folder), partial(pyengine.load, folder, threads=1), share=1)
        for name, folder in folders.items()
    ]
    with closing(Registry(models, count)) as registry, serving(registry) as url:
        yield url, registry


def ask(url, name):
    status, answer = fetch(url, PATH, SHORT | {"model": name})
    assert status == 200, answer
    return answer["choices"][0]["text"]


def loaded(url):
    return "".join(entry["name"][0] for entry in fetch(url, "/api/ps")[1]["models"])


def test_each_name_has_its_model_and_the_least_recently_used_gives_way(folders, alone):
    assert len(set(alone.values())) == 3
    with with_room_for(2, folders) as (url, _):
        assert fetch(url, "/api/show", {"model": "b"})[0] == 200
        assert loaded(url) == ""
        for name, then_loaded in zip("abacb", ["a", "ab", "ab", "ac", "bc"], strict=True):
            assert (ask(url, name), loaded(url)) == (alone[name], then_loaded)
        assert ask(url, None) == alone["a"]


def test_an_unknown_name_lists_the_models_even_if_it_is_a_models_path(folders):
    with with_room_for(2, folders) as (url, _):
        status, answer = fetch(url, PATH, SHORT | {"model": str(folders["a"])})
        assert status == 404 and answer["error"]["message"].endswith("has 'a', 'b', 'c'")
        assert loaded(url) == ""


def test_a_busy_model_stays_while_an_idle_one_can_go(folders):
    with with_room_for(2, folders) as (url, _), request(url, PATH, ENDLESS | {"model": "a"}):
        ask(url, "b")
        ask(url, "c")
        assert loaded(url) == "ac"


def test_a_busy_model_finishes_its_work_but_takes_no_more_while_another_waits(folders, alone):
    with with_room_for(1, folders) as (url, _), ThreadPoolExecutor(2) as pool:
        with request(url, PATH, ENDLESS | {"model": "a"}) as stream:
            answers = {}
            for count, name in enumerate("ba", 2):
                answers[name] = pool.submit(ask, url, name)
                wait_until(lambda count=count: metric(url, "queue_size") == count)
            assert stream.readline() and loaded(url) == "a"
        assert all(answer.result() == alone[name] for name, answer in answers.items())
        assert metric(url, "model_loads_total") == 3


def test_a_client_that_stops_waiting_frees_the_busy_model(folders, alone):
    with with_room_for(1, folders) as (url, _), request(url, PATH, ENDLESS | {"model": "a"}):
        with closing(HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("POST", PATH, '{"model": "b", "prompt": "hi"}')
            wait_until(lambda: metric(url, "queue_size") == 2)
        assert ask(url, "a") == alone["a"]
        assert metric(url, "model_loads_total") == 1


def test_32_clients_get_what_each_gets_alone_from_models_that_take_turns(folders, alone):
    names = list("abc" * 32)
    with with_room_for(1, folders) as (url, _), ThreadPoolExecutor(32) as pool:
        assert list(pool.map(partial(ask, url), names)) == [alone[name] for name in names]
        assert 3 <= metric(url, "model_loads_total") < len(names) / 2


def test_a_model_that_cannot_be_loaded_fails_only_its_own_requests(folders, alone, tmp_path):
    with with_room_for(1, folders) as (url, registry):
        registry.find("b").load = partial(pyengine.load, tmp_path / "gone.gguf")
        status, answer = fetch(url, PATH, SHORT | {"model": "b"})
        assert status == 503 and "gone.gguf" not in str(answer)
        assert ask(url, "a") == alone["a"]


def test_keep_alive(folders):
    def seconds_left(**fields):
        assert fetch(url, "/api/generate", {"model": "a"} | fields)[1]["done_reason"] == "load"
        [entry] = fetch(url, "/api/ps")[1]["models"]
        return (datetime.fromisoformat(entry["expires_at"]) - datetime.now(UTC)).total_seconds()

    with with_room_for(2, folders) as (url, _):
        assert 200 < seconds_left() <= 300
        assert 5300 < seconds_left(keep_alive="1h30m") <= 5400
        assert seconds_left(keep_alive=-1) > 1e9 and seconds_left(keep_alive="-1s") > 1e9
        _, answer = fetch(url, "/api/chat", {"model": "a", "keep_alive": 0})
        assert (answer["done_reason"], loaded(url)) == ("unload", "")
        for keep_alive in (0, "50ms"):
            fetch(url, "/api/embed", {"model": "b", "input": "hi", "keep_alive": keep_alive})
            wait_until(lambda: loaded(url) == "")


@pytest.mark.parametrize(
    ("room", "shares"),
    [
        (1000, [500, 400, 100]),  # all stay, and those that chat split what is spare
        (600, [500, 500, 100]),  # those that chat take turns beside the embedder
        (450, [450, 350, 100]),  # the largest needs the embedder's room too
    ],
)
def test_the_budget_is_divided(room, shares):
    needs = [Need(True, 400, room), Need(True, 300, room), Need(False, 100, room)]
    assert divide(room, needs) == shares


def test_shares_fit_the_limit_and_bound_the_context(folders):
    sources = [Source(name, str(folder), {"threads": 1}) for name, folder in folders.items()]
    limit = SERVER_BYTES + 4 * pyengine.inspect(folders["a"], context_length=4096).memory.total
    with closing(share_out(sources, str(limit), pyengine.Model.verify)) as registry:
        infos = [served.info for served in registry.models]
    assert sum(info.memory.total - SERVER_BYTES for info in infos) <= limit - SERVER_BYTES
    assert all(4096 <= info.context_length < 2**18 for info in infos)


def test_the_command_names_models_and_gives_each_its_flags(folders, alone, tmp_path):
    flags = ["-m", f"talk={folders['a']}", "-m", folders["b"], "--for", "talk", "context-length=99"]
    with server_process(tmp_path, *flags) as (_, url):
        cards = fetch(url, "/v1/models")[1]["data"]
        assert [card["id"] for card in cards] == ["talk", "b"]
        assert (cards[0]["max_model_len"], loaded(url)) == (99, "")
        assert (ask(url, "talk"), ask(url, "b")) == (alone["a"], alone["b"])
        assert ask(url, str(folders["b"])) == alone["b"]


def test_a_lone_model_answers_to_any_name_and_comes_back_when_unloaded(folders, alone, tmp_path):
    with server_process(tmp_path, "-m", f"talk={folders['a']}") as (_, url):
        assert loaded(url) == "t"
        fetch(url, "/api/generate", {"keep_alive": 0})
        assert (loaded(url), ask(url, "any")) == ("", alone["a"])


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-m x=a -m x:latest=b", "two models are called 'x'"),
        ("-m a -m b --name x", "--name is for one"),
        ("-m a -m b --lora c", "--for NAME lora="),
        ("-m x=a -m b --for y threads=1", "no model has that name"),
        ("-m x=a -m b --for x threads=many", "whole number"),
        ("-m x=a -m b --for x colour=red", "expected a loading flag"),
        ("-m x=a -m b --memory-limit 60MB", "x: memory_limit is 60 MB"),
        ("-m a -m b --pipeline", "one model"),
        ("-m a -m ./missing.gguf", "missing.gguf"),
    ],
)
def test_a_mistake_shows_at_the_start(folders, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(folders["a"].parent)
    monkeypatch.setattr("pyengine.server.app.serve", lambda *_: pytest.fail("it began to serve"))
    assert main(["serve", "--port", "0", *flags.split()]) == 1
    assert cause in capsys.readouterr().err
