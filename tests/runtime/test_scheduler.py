import errno
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.runtime import (
    EXACT,
    KINDS,
    afresh,
    engine_held,
    fix_costs,
    held,
    load,
    outcome,
    pool_of,
    random_tokens,
    record_steps,
)

import pyengine
from pyengine.runtime import state
from pyengine.runtime.batching import ROWS_BESIDE_STREAMS
from pyengine.runtime.runner import Runner
from pyengine.runtime.scheduler import Scheduler
from pyengine.sampling import Sampler

# With three tokens to choose from, drafts are often right and often wrong.
NARROW = dict.fromkeys([70, 71, 72], 30.0)


def random_call(rng, earlier):
    start = rng.choice(earlier)
    start = start[: rng.choice([len(start), rng.randrange(len(start) + 1)])][:200]
    prompt = start + random_tokens(rng.choice([1, 5, 40, 130]), rng.random())
    options = EXACT | {
        "max_tokens": rng.choice([1, 7, 70]),
        "seed": rng.randrange(99),
        "temperature": rng.choice([0, 1]),
        "repeat_penalty": rng.choice([1, 1.1]),
        "logit_bias": rng.choice([{}, NARROW, NARROW]),
        "cache": rng.random() < 0.9,
        "speculate": rng.random() < 0.9,
    }
    return prompt, options


@pytest.mark.parametrize("family", [*KINDS, "qwen35"])
@pytest.mark.parametrize("seed", range(3))
def test_every_reply_is_that_of_a_fresh_model_alone(folders, family, seed, tmp_path, monkeypatch):
    fix_costs(monkeypatch)
    rng, folder = random.Random(seed), folders(family)
    tight = pyengine.inspect(folder, context_length=448).memory.total
    settings = [
        {"memory_limit": tight, "context_length": 448},
        {"threads": 2, "draft": folders(family, seed=1)},
        {"memory_limit": tight, "context_length": 448, "cache_dir": tmp_path},
    ][seed]
    earlier, replies = [random_tokens(150)], []
    with load(folder, **settings) as model, load(folder) as fresh:
        for _ in range(4):
            calls = [random_call(rng, earlier) for _ in range(6)]
            with engine_held():
                streams = [model.generate_stream(prompt, **options) for prompt, options in calls]
            next(streams[0].deltas)
            rng.choice(streams).close()
            for stream, (prompt, options) in zip(streams, calls, strict=True):
                reply, expected = stream.reply, afresh(fresh, prompt, **options)
                if reply.finish_reason == "cancelled":
                    assert reply.logprobs == expected[2][: len(reply.tokens)]
                else:
                    assert outcome(reply) == expected
                earlier.append(prompt + reply.tokens)
                replies.append(reply)
    drafted = sum(reply.timings.drafted_tokens for reply in replies)
    assert 0 < sum(reply.timings.accepted_tokens for reply in replies) < drafted
    assert any(reply.usage.cached_tokens for reply in replies)


def test_a_batch_shares_its_steps(model, monkeypatch):
    prompts = [random_tokens(4, seed) for seed in range(8)]
    expected = [afresh(model, prompt, **EXACT) for prompt in prompts]
    steps = record_steps(monkeypatch)
    replies = model.generate_batch(prompts, **EXACT, speculate=False)
    assert list(map(outcome, replies)) == expected
    assert steps == [[4] * 8] + [[1] * 8] * 7


def test_a_batch_may_be_larger_than_a_step(model):
    prompts = [random_tokens(3, seed) for seed in range(150)]
    options = EXACT | {"max_tokens": 3}
    replies = model.generate_batch(prompts, **options)
    assert list(map(outcome, replies)) == [afresh(model, prompt, **options) for prompt in prompts]


def test_threads_each_get_what_they_would_alone(each_kind):
    prompts = [random_tokens(20 + 30 * seed, seed) for seed in range(6)]
    with load(each_kind) as model, ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda prompt: model.generate(prompt, **EXACT), prompts))
        assert list(map(outcome, replies)) == [afresh(model, each, **EXACT) for each in prompts]


def test_a_long_prefill_does_not_stall_a_stream(endless, monkeypatch):
    with endless.generate_stream("a", ignore_eos=True, speculate=False, logprobs=0) as stream:
        next(stream.deltas)
        steps = record_steps(monkeypatch)
        endless.generate(random_tokens(640), max_tokens=1)
    shared = [step for step in steps if step != [1]]
    assert shared == [[1, ROWS_BESIDE_STREAMS]] * (640 // ROWS_BESIDE_STREAMS)


def test_a_short_prompt_overtakes_a_long_one(model, monkeypatch):
    steps = record_steps(monkeypatch)
    model.generate_batch([random_tokens(1000), random_tokens(5, 1)], max_tokens=1)
    assert [5, 123] in steps[:3]


def test_kinds_of_output_take_turns(endless):
    alone = endless.embed(["some text"])
    with endless.generate_stream("a", ignore_eos=True):
        assert (endless.embed(["some text"]) == alone).all()


def test_requests_give_way_when_memory_runs_out(each_kind, monkeypatch):
    preempted, preempt = [], Scheduler._preempt
    monkeypatch.setattr(
        Scheduler, "_preempt", lambda self, each: (preempted.append(1), preempt(self, each))
    )
    limit = pyengine.inspect(each_kind).memory.total
    prompts, options = [[5, 6], [7, 8]], EXACT | {"max_tokens": 900, "logprobs": None}
    with load(each_kind, memory_limit=limit) as model:
        replies = model.generate_batch(prompts, **options)
        assert held(model) <= pool_of(model).limit
        assert list(map(outcome, replies)) == [afresh(model, each, **options) for each in prompts]
    assert preempted


def test_no_memory_is_an_error_and_the_model_stays_usable(model, monkeypatch):
    expected = afresh(model, [5, 6], **EXACT)

    def refuse(*arguments, **keywords):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    with monkeypatch.context() as patch:
        patch.setattr(state, "mmap", refuse)
        with pytest.raises(MemoryError, match="state of 2 tokens"):
            model.generate_batch([[5, 6], [7, 8]])
    assert outcome(model.generate([5, 6], **EXACT)) == expected


def test_a_stray_interruption_changes_nothing(each_kind, monkeypatch):
    fix_costs(monkeypatch)
    prompt, options = random_tokens(200), EXACT | {"max_tokens": 40, "logit_bias": NARROW}
    faults = iter([False, True, False, False, False] * 6)

    def interrupted_late(*arguments):
        rows = Runner.step(runner, *arguments)
        if next(faults, False):
            raise InterruptedError
        return rows

    with load(each_kind, draft=each_kind) as model:
        expected = afresh(model, prompt, **options)
        runner = model._gateway.scheduler.runner
        monkeypatch.setattr(runner, "step", interrupted_late)
        assert outcome(model.generate(prompt, **options)) == expected


def test_one_failing_request_leaves_the_others_alone(model):
    banned = dict.fromkeys(range(288), float("-inf"))
    with engine_held():
        bad, good = (
            model.generate_stream("a", logit_bias=banned),
            model.generate_stream("b", **EXACT),
        )
    with pytest.raises(pyengine.Error, match="logit_bias"):
        list(bad)
    assert outcome(good.reply) == afresh(model, "b", **EXACT)


def test_a_step_is_not_begun_if_its_call_was_cancelled_while_it_was_made(each_kind, monkeypatch):
    prompt, steps, segment = random_tokens(300), record_steps(monkeypatch), state.State.segment

    def cancelling(*arguments, **keywords):
        stream.close()
        return segment(*arguments, **keywords)

    with load(each_kind) as model:
        with monkeypatch.context() as patch:
            patch.setattr(state.State, "segment", cancelling)
            with engine_held():
                stream = model.generate_stream(prompt)
            assert (stream.reply.finish_reason, steps) == ("cancelled", [])
        assert outcome(model.generate(prompt, **EXACT)) == afresh(model, prompt, **EXACT)


@pytest.mark.parametrize(("owner", "method"), [(Sampler, "sample"), (Runner, "step")])
def test_an_error_that_is_kept_holds_no_state(each_kind, monkeypatch, owner, method):
    def failing(*arguments):
        raise pyengine.Error("on purpose") from ValueError("the cause")

    monkeypatch.setattr(owner, method, failing)
    with load(each_kind) as model:
        with pytest.raises(pyengine.Error, match="on purpose") as kept:
            model.generate(random_tokens(100), cache=False)
        assert held(model) == 0
    assert "the cause" in kept.value.__notes__[0] and "in failing" in kept.value.__notes__[0]
