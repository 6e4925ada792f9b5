"""One budget, from memory_limit or from the device, for all that calls hold."""

import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.runtime import engine_held, held, in_child, load, pool_of, random_tokens

import pyengine
from pyengine.runtime.loading import fitting
from pyengine.runtime.loading.device import device_budget

LOOPING = {"ignore_eos": True, "logit_bias": {70: 100.0}}


@pytest.fixture
def large_cache(folders):
    """Its KV cache of 1,024 tokens is large enough to pay for the first schema."""
    return folders(head_dim=256, num_hidden_layers=16)


def at_its_limit(folder, **settings):
    """With just the memory for one full context."""
    return load(folder, memory_limit=pyengine.inspect(folder, **settings).memory.total)


def on_a_device_of(monkeypatch, size):
    monkeypatch.setattr(fitting, "device_budget", lambda: size)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/", {"memory.max": "1000000"}, 10**6),
        ("0::/a/b", {"a/memory.max": "1000000", "a/b/memory.max": "max"}, 10**6),
        ("0::/a", {"a/memory.max": "3000000", "a/memory.high": "2000000"}, 2 * 10**6),
        ("4:memory:/docker/1\n3:cpu:/", {"memory/memory.limit_in_bytes": "1000000"}, 10**6),
        ("4:memory:/", {"memory/memory.limit_in_bytes": "9223372036854771712"}, None),
        ("", {}, None),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="needs sysconf")
def test_the_default_budget_is_the_tightest_groups_or_the_devices(tmp_path, groups, files, limit):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert device_budget(tmp_path) == int(0.9 * limit if limit else 0.8 * installed)


def test_a_reply_that_loops_ends_within_the_devices_memory(folders, monkeypatch):
    folder = folders(max_position_embeddings=2**17, head_dim=256, num_hidden_layers=16)
    budget = pyengine.inspect(folder, context_length=1024).memory.total
    on_a_device_of(monkeypatch, budget)
    with load(folder) as model:
        assert (model.info.context_length, model.info.fitting_context) == (2**17, 1024)
        assert "hold a context of 1024" in model.info.notes[-1]
        reply = model.generate(random_tokens(1000), **LOOPING)
        assert reply.finish_reason == "length"
        assert 24 <= len(reply.tokens) < 200
        assert held(model) < budget / 2


def test_a_model_larger_than_the_device_runs_from_its_file(folders, monkeypatch):
    on_a_device_of(monkeypatch, 10**6)
    with load(folders(), context_length=1000) as model:
        assert (model.info.fits, model.info.fitting_context) == (False, 0)
        assert model.generate("a", schema=["yes"]).parsed == "yes"


def test_inspect_says_whether_a_model_fits(folders):
    limit = pyengine.inspect(folders(), context_length=512).memory.total
    info = pyengine.inspect(folders(), memory_limit=limit, threads=1)
    assert (info.fits, info.fitting_context, info.memory_budget) == (True, 512, limit)
    with load(folders(), memory_limit=limit) as model:
        assert model.info == info
    assert not pyengine.inspect(folders(), memory_limit=limit, context_length=600).fits
    assert not pyengine.inspect(folders(), memory_limit="10MB").fits


def test_reserved_memory_is_left_to_the_program(folders):
    limit = pyengine.inspect(folders(), context_length=512).memory.total + 10**7
    with load(folders(), memory_limit=limit, reserved_memory="10MB") as model:
        assert (model.info.context_length, model.info.memory.total) == (512, limit)
        assert pool_of(model).limit == model.info.memory.state


def test_a_chat_is_trimmed_to_the_room_that_a_schema_has_left(large_cache):
    turns = [{"role": role, "content": "word " * 9} for role in ("user", "assistant") * 20]
    with at_its_limit(large_cache) as model:
        assert model.chat(turns[:-1], schema=["yes"], overflow="trim").parsed == "yes"
        for length in (1, 15, 39):
            reply = model.chat(turns[:length], overflow="trim", max_tokens=100, **LOOPING)
            assert len(reply.tokens) == 100
        reply = model.generate(random_tokens(300), **LOOPING)
        assert reply.finish_reason == "length"
        assert 0 < len(reply.tokens) < 400
        with pytest.raises(MemoryError, match="there is room for"):
            model.generate(random_tokens(1000))


def test_threads_that_bring_the_first_schema_at_once_share_one_index(large_cache, monkeypatch):
    from pyengine.sampling import constraint

    built = []
    build = constraint.LLTokenizer
    monkeypatch.setattr(constraint, "LLTokenizer", lambda *a: built.append(a) or build(*a))
    with at_its_limit(large_cache) as model, ThreadPoolExecutor(8) as threads:
        before = pool_of(model).limit
        replies = threads.map(lambda _: model.generate("a", schema=["yes"]), range(8))
        assert [reply.parsed for reply in replies] == ["yes"] * 8
        assert 10e6 < before - pool_of(model).limit < 19e6
    assert len(built) == 1


def test_logprobs_shorten_a_reply_that_would_pass_the_limit(folders):
    with at_its_limit(folders()) as model:
        reply = model.generate("a", logprobs=100, **LOOPING)
    assert reply.finish_reason == "length"
    assert 100 < len(reply.tokens) < 200


def test_streams_count_for_as_long_as_they_are_kept(folders):
    with at_its_limit(folders()) as model:
        streams = []
        with pytest.raises(MemoryError, match=r"streams hold|No memory"):
            for _ in range(16):
                streams.append(model.generate_stream("a", logprobs=20, max_tokens=100, **LOOPING))
                assert len(streams[-1].reply.logprobs) == 100
        assert len(streams) > 4
        streams.clear()
        gc.collect()
        assert len(model.generate("a", **LOOPING).tokens) > 1000


def test_streams_with_a_schema_cannot_pile_up_past_the_limit(large_cache):
    with at_its_limit(large_cache) as model:
        model.generate("a", schema=["yes"])
        with engine_held(), pytest.raises(MemoryError, match="streams hold"):
            _ = [model.generate_stream("a", schema=["yes"]) for _ in range(300)]


def test_a_batchs_results_push_out_cached_prompts_and_fail_nothing(folders):
    with at_its_limit(folders()) as model:
        prompt = random_tokens(300)
        model.generate(prompt, max_tokens=1)
        options = {"max_tokens": 4, "logprobs": 100, "cache": False, **LOOPING}
        model.generate_batch(["a"] * 100, **options)
        assert model.generate(prompt, max_tokens=1).usage.cached_tokens == 0
        replies = model.generate_batch([*"a" * 100, random_tokens(1000, seed=1)], **options)
        assert [len(reply.tokens) for reply in replies] == [4] * 101


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("megabytes", [1, 20, 60, 160])
def test_a_tight_address_space_is_a_memory_error_and_no_abort(folders, megabytes):
    program = """
        import resource, sys, pyengine
        model = pyengine.load(sys.argv[1], threads=1)
        model.chat("Hi", max_tokens=1)
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (int(sys.argv[2]) << 20), -1))
        try:
            print(model.chat("Hi", schema={"const": "yes"}).parsed)
        except MemoryError:
            print("refused")
    """
    expected = {1: ["refused"], 160: ["yes"]}.get(megabytes, ["refused", "yes"])
    assert in_child(program, folders(vocab_size=4096), megabytes).strip() in expected
