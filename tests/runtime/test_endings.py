"""A program that ends, is interrupted or closes its model while calls are under way."""

import sys
import threading
from pathlib import Path

import pytest
from support.frontends import wait_until
from support.models import tiny_model
from support.runtime import held, in_child, load

from pyengine.runtime.scheduler import Scheduler

FOREVER = {"ignore_eos": True, "cache": False}


@pytest.mark.parametrize("repeat", range(3))
def test_a_program_may_end_with_schemas_and_jobs_under_way(folders, repeat):
    program = """
        import itertools, re, sys, threading, pyengine
        model = pyengine.load(sys.argv[1], threads=1)
        endless = re.compile("[a-z]{9000}")
        streams = [model.generate_stream("a", schema=endless) for _ in range(8)]
        job = model.embed_job(["some words " * 50] * 100_000)
        def ask():
            while True:
                assert model.generate("a", schema=["yes", "no"]).finish_reason == "stop"
        threading.Thread(target=ask, daemon=True).start()
        for _ in itertools.islice(streams[0], 50):
            pass
    """
    assert in_child(program, folders(max_position_embeddings=2**18)) == ""


@pytest.mark.parametrize("call", ["generate", "generate_stream"])
def test_ctrl_c_just_after_a_call_is_submitted_stops_it(endless, monkeypatch, call):
    submit = Scheduler.submit

    def interrupted(self, requests):
        submit(self, requests)
        wait_until(lambda: held(endless) > 0)
        raise KeyboardInterrupt

    monkeypatch.setattr(Scheduler, "submit", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:  # with its frames, as a prompt keeps them
        getattr(endless, call)("a", **FOREVER)
    wait_until(lambda: held(endless) == 0, seconds=5)
    assert kept.traceback


def test_ctrl_c_while_the_engine_starts_leaves_one_engine_thread():
    program = """
        import threading
        from pyengine.runtime.engine import engine
        start = threading.Thread.start
        def interrupted(thread):
            start(thread)
            raise KeyboardInterrupt
        threading.Thread.start = interrupted
        try:
            engine.call(int)
        except KeyboardInterrupt:
            threading.Thread.start = start
        print(len({engine.call(threading.get_ident) for _ in range(200)}))
    """
    assert in_child(program) == "1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("call", ["chat", "generate_batch", "embed", "score", "stream"])
def test_closing_under_a_blocked_call_unmaps_the_file(tmp_path, call):
    folder = tiny_model("llama", tmp_path, max_position_embeddings=2**18)
    model = load(folder, draft=folder)
    calls = {
        "chat": lambda: model.chat("Hi", **FOREVER),
        "generate_batch": lambda: model.generate_batch(["a", "b"], **FOREVER),
        "embed": lambda: model.embed([[5] * 200_000]),
        "score": lambda: model.score([5] * 200_000),
        "stream": lambda: model.generate_stream("a", **FOREVER).reply,
    }
    errors = []

    def blocked():
        try:
            calls[call]()
        except ValueError as error:
            errors.append(error)  # with its frames

    thread = threading.Thread(target=blocked)
    thread.start()
    wait_until(lambda: held(model) > 0)
    assert str(folder) in Path("/proc/self/maps").read_text()
    model.close()
    thread.join()
    assert "closed" in str(errors[0])
    wait_until(lambda: str(folder) not in Path("/proc/self/maps").read_text(), seconds=2)
