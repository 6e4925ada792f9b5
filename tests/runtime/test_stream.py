import asyncio
import itertools
import time

import pytest
from support.frontends import wait_until
from support.runtime import (
    EXACT,
    afresh,
    engine_held,
    held,
    outcome,
    random_tokens,
    record_steps,
    script,
)

FOREVER = {"ignore_eos": True, "cache": False, "logit_bias": {70: 100.0}}
LONGER = EXACT | {"max_tokens": 40}


def assert_work_stops(model):
    wait_until(lambda: held(model) == 0, seconds=5)


def test_pieces_and_deltas_join_to_the_reply(model):
    expected = model.chat("Hello", **LONGER)
    stream = model.chat_stream("Hello", **LONGER)
    assert "".join(stream) == expected.text
    assert outcome(stream.reply) == outcome(expected)
    deltas = list(model.chat_stream("Hello", **LONGER).deltas)
    assert "".join(delta.text for delta in deltas) == expected.text
    assert [each for delta in deltas for each in delta.logprobs] == expected.logprobs


def test_two_streams_advanced_in_turn(model):
    streams = [model.generate_stream(prompt, **LONGER) for prompt in "ab"]
    pieces = zip(*itertools.zip_longest(*streams, fillvalue=""), strict=True)
    assert list(map("".join, pieces)) == [afresh(model, prompt, **LONGER)[1] for prompt in "ab"]


def test_async_iteration_and_await(model):
    async def joined(stream):
        return "".join([piece async for piece in stream])

    async def main():
        streams = [model.generate_stream("a", **LONGER) for _ in range(3)]
        text, reply = await asyncio.gather(joined(streams[0]), streams[1])
        return [text, reply.text, "".join([delta.text async for delta in streams[2].deltas])]

    assert asyncio.run(main()) == [model.generate("a", **LONGER).text] * 3


def test_waiting_does_not_block_the_loop(model):
    async def main():
        with engine_held():
            waiting = asyncio.ensure_future(model.generate_stream("a", **EXACT))
            await asyncio.sleep(0.01)
            assert not waiting.done()
        return await waiting

    assert len(asyncio.run(main()).tokens) == 8


@pytest.mark.parametrize("iterating", [False, True])
def test_cancelling_a_task_stops_the_work(endless, iterating):
    stream = endless.generate_stream("a", **FOREVER)

    async def read():
        return [piece async for piece in stream] if iterating else await stream

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(read(), 0.02))
    assert stream.reply.finish_reason == "cancelled"
    assert_work_stops(endless)


def test_a_dropped_stream_stops_and_frees_its_memory(endless):
    for _ in endless.generate_stream("a", **FOREVER):
        assert held(endless) > 0
        break
    assert_work_stops(endless)


def test_a_closed_stream_ends_and_keeps_what_it_had(endless):
    with endless.generate_stream("a", **FOREVER) as stream:
        first = next(stream)
        assert stream.usage.completion_tokens >= 1
    assert list(stream) == []
    assert stream.reply.text.startswith(first)
    assert stream.reply.finish_reason == "cancelled"


def test_a_stream_that_is_closed_before_its_turn_takes_no_step(model, monkeypatch):
    steps = record_steps(monkeypatch)
    with engine_held():
        stream = model.generate_stream("a")
        stream.close()
    assert (stream.reply.tokens, steps) == ([], [])


def test_closing_interrupts_a_long_prefill(endless, monkeypatch):
    expected, steps = afresh(endless, "a", **EXACT), record_steps(monkeypatch)
    stream = endless.generate_stream(random_tokens(100_000))
    wait_until(lambda: len(steps) > 3)
    started = time.monotonic()
    stream.close()
    assert stream.reply.tokens == []
    assert time.monotonic() - started < 0.25
    assert outcome(endless.generate("a", **EXACT)) == expected


def test_open_streams_fail_once_the_model_is_closed(endless):
    running, unread = (endless.generate_stream("a", **FOREVER, max_tokens=n) for n in (None, 2))
    read = endless.generate_stream("a", **FOREVER, max_tokens=4)
    text = "".join(read)
    endless.close()
    for stream in (running, unread):
        with pytest.raises(ValueError, match="closed"):
            next(stream)
    with pytest.raises(ValueError, match="closed"):
        _ = running.reply
    assert read.reply.text == text


@pytest.mark.parametrize("logprobs", [None, 2])
@pytest.mark.parametrize("most", [3, 5, 6])
def test_an_emoji_is_never_split(model, monkeypatch, most, logprobs):
    script(monkeypatch, model.tokenize("a🙂b"))
    stream = model.generate_stream("x", max_tokens=most, logprobs=logprobs)
    pieces = list(stream)
    assert pieces == {3: ["a", "\ufffd"], 5: ["a", "🙂"], 6: ["a", "🙂", "b"]}[most]
    assert stream.reply.usage.completion_tokens == most
    assert "".join(pieces) == model.generate("x", max_tokens=most, logprobs=logprobs).text


@pytest.mark.parametrize(
    ("stop", "text"),
    [
        (" two th", "one"),
        (["three", "wo thr"], "one t"),
        (("wo thr", "three"), "one t"),
        ("three!", "one two three"),
    ],
)
def test_stop_strings_are_held_back(model, monkeypatch, stop, text):
    script(monkeypatch, [*model.tokenize("one two three"), 2])
    stream = model.chat_stream("x", stop=stop)
    assert ("".join(stream), stream.reply.text, stream.reply.finish_reason) == (text, text, "stop")
