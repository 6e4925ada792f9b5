"""Batches and jobs: a window at a time, in turn with other calls, and with nothing lost."""

import asyncio
import gc
import itertools
import threading
import tracemalloc

import numpy as np
import pydantic
import pytest
from support.frontends import wait_until
from support.runtime import EXACT, engine_held, held, load, outcome, random_tokens, record_steps

import pyengine
from pyengine.runtime.calls import blocking
from pyengine.runtime.calls.blocking import WINDOW
from pyengine.runtime.engine import engine

BATCH_CALLS = {
    "generate_batch": lambda model, texts: model.generate_batch(texts, max_tokens=2, cache=False),
    "chat_batch": lambda model, texts: model.chat_batch(texts, schema=["yes", "no"], cache=False),
    "embed": lambda model, texts: model.embed(texts),
    "classify": lambda model, texts: model.classify(texts, ["yes", "no"]),
}


def numbers(count):
    return [str(number) for number in range(count)]


def test_a_batch_of_many_windows_gives_each_reply_in_its_place(model):
    prompts = [random_tokens(1 + seed % 9, seed) for seed in range(3 * WINDOW)]
    replies = model.generate_batch(iter(prompts), **EXACT)
    assert list(map(outcome, replies)) == [outcome(model.generate(p, **EXACT)) for p in prompts]


@pytest.mark.parametrize("call", ["generate_batch", "embed"])
def test_items_are_drawn_only_as_others_end(model, call):
    drawn = []

    def prompts():
        for number in range(3 * WINDOW):
            drawn.append(number)
            yield "a"

    thread = threading.Thread(target=BATCH_CALLS[call], args=[model, prompts()])
    with engine_held():
        thread.start()
        wait_until(lambda: len(drawn) >= WINDOW)
        thread.join(0.05)
        assert len(drawn) == WINDOW
    thread.join()
    assert len(drawn) == 3 * WINDOW


@pytest.mark.parametrize("call", BATCH_CALLS)
def test_memory_beside_the_results_does_not_grow_with_the_items(model, monkeypatch, call):
    monkeypatch.setattr(blocking, "WINDOW", 8)

    def working_bytes(count):
        tracemalloc.start()
        results = BATCH_CALLS[call](model, numbers(count))
        gc.collect()
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(results) == count
        return peak - kept

    BATCH_CALLS[call](model, ["imports and the grammar's index"])
    assert working_bytes(12 * 8) < 2 * working_bytes(3 * 8)


@pytest.mark.parametrize("call", BATCH_CALLS)
def test_a_chat_behind_a_batch_starts_within_a_few_steps(model, monkeypatch, call):
    steps = record_steps(monkeypatch)
    texts = [f"{number} " * 30 for number in range(2 * WINDOW)]
    thread = threading.Thread(target=BATCH_CALLS[call], args=[model, texts])
    thread.start()
    wait_until(lambda: steps)
    with engine_held():
        stream = model.chat_stream("Hi", max_tokens=1, cache=False)
        before = []
        engine.post(lambda: before.append(len(steps)))
        generation = stream._generation
        end = generation.end
        after = []
        generation.end = lambda error=None: (after.append(len(steps)), end(error))
    thread.join()
    assert after[0] - before[0] <= 4 < len(steps) - after[0]


@pytest.mark.parametrize("call", BATCH_CALLS)
def test_a_bad_item_found_late_is_named_and_the_others_are_kept(model, call):
    texts = numbers(2 * WINDOW)
    texts[100] = "~" * 2000
    with pytest.raises(pyengine.ContextOverflowError, match=r"^Item 100 of the batch") as raised:
        BATCH_CALLS[call](model, texts)
    results = raised.value.results
    assert results.pop(100) is raised.value
    [alone] = BATCH_CALLS[call](model, ["0"])
    assert [type(result) for result in results] == [type(alone)] * (2 * WINDOW - 1)


def test_a_reply_that_fails_its_validator_costs_no_other(model):
    class Answer(pydantic.BaseModel):
        sure: bool

        @pydantic.field_validator("sure")
        @classmethod
        def must_be_sure(cls, sure):
            if not sure:
                raise ValueError("is not sure")
            return sure

    class Unchecked(pydantic.BaseModel):
        sure: bool

    options = {"seed": 1, "temperature": 5}
    prompts = ["a" * length for length in range(1, 20)]
    expected = model.generate_batch(prompts, schema=Unchecked, **options)
    sure = [reply.parsed.sure for reply in expected]
    assert set(sure) == {False, True}
    with pytest.raises(ValueError, match=f"tem {sure.index(False)} of the batch") as raised:
        model.generate_batch(prompts, schema=Answer, **options)
    results = raised.value.results
    assert [isinstance(result, pyengine.Reply) for result in results] == sure
    assert [result.text for result in results] == [reply.text for reply in expected]


def test_an_interrupted_batch_keeps_what_had_finished_and_stops_the_rest(model):
    def prompts():
        yield from ["a"] * (2 * WINDOW)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as raised:
        model.generate_batch(prompts(), max_tokens=1, cache=False)
    assert sum(result is not None for result in raised.value.results) >= WINDOW
    wait_until(lambda: held(model) == 0)


def test_jobs_give_what_the_calls_give_and_count_their_tokens(model):
    texts = ["one text", "another"]

    async def main():
        return await asyncio.gather(embedding, scoring)

    embedding = model.embed_job(texts, dimensions=8)
    scoring = model.score_job("one text", alternatives=2)
    vectors, score = asyncio.run(main())
    assert np.array_equal(vectors, model.embed(texts, dimensions=8))
    assert score == scoring.result() == model.score("one text", alternatives=2)
    assert embedding.prompt_tokens == sum(len(model.tokenize(text)) for text in texts)
    assert scoring.prompt_tokens == len(model.tokenize("one text"))
    with pytest.raises(ValueError, match="empty"):
        model.embed_job([[]]).result()


@pytest.mark.parametrize("call", ["embed_job", "score_job"])
@pytest.mark.parametrize("way", ["cancel", "close", "drop"])
def test_a_job_that_nobody_wants_stops(endless, call, way):
    long = [5] * 200_000
    job = endless.embed_job([long] * 1000) if call == "embed_job" else endless.score_job(long)
    wait_until(lambda: held(endless) > 0)
    if way == "cancel":
        with pytest.raises(TimeoutError):
            asyncio.run(asyncio.wait_for(job, 0.01))
    elif way == "close":
        job.close()
        with pytest.raises(pyengine.Error, match="closed before"):
            job.result()
    else:
        del job
    wait_until(lambda: held(endless) == 0, seconds=5)
    wait_until(lambda: all(thread.name != "pyengine job" for thread in threading.enumerate()))


def test_closing_the_model_ends_an_endless_batch(folders):
    model = load(folders())

    def prompts():
        for number in itertools.count():
            if number == 2 * WINDOW:
                model.close()
            yield "a"

    with pytest.raises(ValueError, match=r"^The model is closed"):
        model.generate_batch(prompts(), max_tokens=1)
