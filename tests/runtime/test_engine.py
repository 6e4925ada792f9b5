"""Forks, signals, exits and leaks. What could hang or crash runs in a child process."""

import sys

import pytest
from support.runtime import in_child

from pyengine.runtime.engine import engine

linux = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and /proc")


def test_a_call_gives_its_result_or_its_error():
    assert engine.call(lambda: engine.call(lambda: 7)) == 7
    with pytest.raises(ZeroDivisionError):
        engine.call(lambda: 1 / 0)


@linux
def test_both_sides_of_a_fork_generate(folders):
    program = """
        import os, sys, warnings, pyengine
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
        model = pyengine.load(sys.argv[1], threads=2)
        def ask(prompt, **more):
            return model.generate(prompt, max_tokens=20, seed=1, logprobs=0, **more).logprobs
        ask("shared start " * 9)
        stream = model.generate_stream("a", ignore_eos=True)
        child = os.fork()
        prompt = "shared start " * 9 + ("parent" if child else "child")
        assert ask(prompt) == ask(prompt, cache=False)
        if child:
            assert os.waitpid(child, 0)[1] == 0
            assert next(stream)
            print("parent")
        else:
            try:
                stream.reply
            except pyengine.Error as error:
                print("forked" in str(error))
    """
    assert in_child(program, folders(max_position_embeddings=2**18)).split() == ["True", "parent"]


@linux
def test_forks_may_follow_each_other_at_once_as_a_process_pools_do():
    program = """
        import os, signal, warnings
        from pyengine.runtime.engine import engine
        warnings.simplefilter("ignore", DeprecationWarning)
        signal.alarm(20)
        engine.call(int)
        for _ in range(500):  # the hooks alone, which leave the engine no time to wake
            engine._pause()
            engine._resume()
        for _ in range(20):
            if os.fork() == 0:
                os._exit(0)
        print(engine.call(lambda: 7))
    """
    assert in_child(program) == "7\n"


@linux
def test_ctrl_c_returns_at_once_and_the_next_call_is_right(folders):
    program = """
        import signal, sys, time, pyengine
        model = pyengine.load(sys.argv[1], threads=1)
        def ask():
            return model.generate([5] * 300, max_tokens=5, seed=1, logprobs=0).logprobs
        expected = ask()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        due = time.monotonic() + 0.3
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            model.generate([5] * 200_000)
        except KeyboardInterrupt:
            print(time.monotonic() - due < 0.25, ask() == expected)
        busy = time.process_time()
        time.sleep(0.2)
        print(time.process_time() - busy < 0.02)
    """
    assert in_child(program, folders("lfm2", max_position_embeddings=2**18)).split() == ["True"] * 3


def test_a_program_may_end_in_the_middle_of_a_step_and_nothing_is_printed(folders):
    program = """
        import sys, time, pyengine
        stream = pyengine.load(sys.argv[1], threads=2).generate_stream([5] * 200_000)
        time.sleep(0.1)
    """
    assert in_child(program, folders(max_position_embeddings=2**18)) == ""


def test_output_streams_may_be_buffers_and_stay_empty(folders):
    program = """
        import io, sys
        sys.stdout = sys.stderr = buffer = io.StringIO()
        import pyengine
        with pyengine.load(sys.argv[1], threads=2) as model:
            parsed = model.chat("Hi", schema=["yes"]).parsed
        print(parsed, repr(buffer.getvalue()), file=sys.__stdout__)
    """
    assert in_child(program, folders()) == "yes ''\n"


@linux
def test_memory_descriptors_and_threads_stay_level(folders):
    program = """
        import os, sys, pyengine
        def measure():
            pages = int(open("/proc/self/statm").read().split()[1])
            counts = [len(os.listdir(f"/proc/self/{each}")) for each in ("fd", "task")]
            print(pages * os.sysconf("SC_PAGE_SIZE"), *counts)
        closed = []
        for count in range(110):
            with pyengine.load(sys.argv[1], threads=1) as model:
                model.generate("a", max_tokens=1)
            closed.append(model)
            if count in (9, 109):
                measure()
        model = pyengine.load(sys.argv[1], threads=1)
        for count in range(1200):
            model.generate([3 + count % 280, 3 + count // 280, 5], max_tokens=1)
            if count in (199, 1199):
                measure()
    """
    lines = [list(map(int, line.split())) for line in in_child(program, folders()).splitlines()]
    for before, after in (lines[:2], lines[2:]):
        assert after[0] - before[0] < 4_000_000
        assert after[1:] == before[1:]


@pytest.mark.oracle
@pytest.mark.parametrize("imports", ["torch, pyengine.model", "pyengine.model, torch"])
def test_beside_torch(folders, imports):
    program = f"""
        import sys, {imports}
        model = pyengine.load(sys.argv[1], threads=2)
        before = model.logits([5, 6, 7])
        torch.ones(512, 512) @ torch.ones(512, 512)
        print((model.logits([5, 6, 7]) == before).all())
    """
    assert in_child(program, folders()) == "True\n"
