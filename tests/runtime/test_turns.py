"""No call waits long for another, and none waits for ever. Time is counted in steps."""

import random

import numpy as np
import pytest
from support.runtime import layout_of, pool_of, random_tokens, run, scheduler_of

from pyengine.runtime.request import Request
from pyengine.runtime.state import state_bytes
from pyengine.runtime.turns import SHORTEST_TURN


class Counted(Request):
    """Gives `count` greedy tokens, calls `on_token` after each, and notes the step of each."""

    def __init__(self, model, prompt_length, count, output="logits", seed=None):
        prompt = random_tokens(prompt_length, random.random() if seed is None else seed)
        super().__init__(prompt, prompt_length - 1, cache=True)
        self.output = output
        self.scheduler = scheduler_of(model)
        self.count = count
        self.steps = []
        self.on_token = lambda: None

    def now(self):
        return self.scheduler._batcher.steps

    def submit(self):
        self.submitted = self.now()
        self.scheduler.submit([self])

    def receive(self, state, segment, rows):
        self.steps.append(self.now())
        self.tokens.append(int(np.argmax(rows[-1])))
        self.next_wanted += 1
        self.complete = len(self.steps) == self.count
        self.on_token()


def allow(model, sequences, length):
    pool_of(model).limit = sequences * state_bytes(layout_of(model), length, 128)


@pytest.mark.parametrize("tight", [False, True])
@pytest.mark.parametrize(
    ("count", "prompt_length", "tokens", "output", "one_call"),
    [
        (2000, 8, 3, "logits", True),
        (2000, 10, 1, "hidden", True),
        (500, 200, 1, "hidden", True),
        (32, 9, 9999, "logits", True),
        (32, 9, 9999, "logits", False),
        (80, 9, 9999, "logits", False),
    ],
)
def test_a_short_chat_starts_within_a_few_steps(
    endless, count, prompt_length, tokens, output, one_call, tight
):
    if tight:
        allow(endless, 6, max(64, prompt_length))
    crowd = [Counted(endless, prompt_length, tokens, output) for _ in range(count)]
    chat = Counted(endless, 30, 5)
    submitted = []

    def submit_when_all_are_under_way():
        if not submitted and (one_call or all(each.steps for each in crowd)):
            submitted.append(chat.submit())

    for request in crowd:
        request.on_token = submit_when_all_are_under_way
        request.owner = None if one_call else object()
    scheduler_of(endless).submit(crowd)
    chat.ending.wait(chat.has_ended)
    for request in crowd:
        request.cancel()
    assert chat.error is None
    assert chat.steps[0] - chat.submitted <= SHORTEST_TURN + 3
    assert chat.steps[-1] - chat.steps[0] <= 3 * 4


@pytest.mark.parametrize("arrives_first", [True, False])
def test_a_long_request_ends_although_short_ones_keep_coming(model, arrives_first):
    allow(model, 1, 900)
    alone = Counted(model, 700, 150, seed=1)
    alone.cache = False
    run(scheduler_of(model), [alone])
    long = Counted(model, 700, 150, seed=1)
    shorts = []

    def another():
        if not long.has_ended() and len(shorts) < 3000:
            short = Counted(model, 5, 9)
            short.on_token = lambda: len(short.steps) == 3 and another()
            shorts.append(short)
            short.submit()

    for start in [long.submit, another, another][:: 1 if arrives_first else -1]:
        start()
    long.ending.wait(long.has_ended)
    assert long.tokens == alone.tokens
    assert len(shorts) < 300
    for short in shorts:
        short.ending.wait(short.has_ended)
        assert short.complete


def test_streams_that_do_not_fit_one_step_advance_evenly(model):
    streams = [Counted(model, 3, 40) for _ in range(50)]
    for stream in streams:
        stream.owner = object()
    run(scheduler_of(model), streams)
    assert max(np.diff(stream.steps).max() for stream in streams) <= 3
