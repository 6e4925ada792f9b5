"""Whatever a model has been through, a call gives what it would give on a fresh one."""

import random
import re

import numpy as np
import pytest
from support.runtime import afresh, engine_held, fix_costs, load, outcome, pool_of

from pyengine.runtime.runner import Runner
from pyengine.runtime.state import state_bytes

# Windows shorter and longer than a page, in some layers and in all; borrowed caches; recurrence.
MODELS = {
    "plain": ("llama", {}),
    "all-windowed": ("phi3", {"sliding_window": 70}),
    "borrowing": ("gemma4", {}),
    "convolving": ("lfm2", {}),
    "delta": ("qwen35", {"num_hidden_layers": 2, "full_attention_interval": 2}),
}
CONTEXT = 410


class History:
    """Random calls, whose prompts branch off earlier prompts and replies."""

    def __init__(self, seed, fresh):
        self.chance, self.fresh = random.Random(seed), fresh
        self.texts = [self.words(200)]
        self.messages = [{"role": "system", "content": "Be brief. " * 8}]

    def words(self, count):
        return self.chance.choices(range(70, 76), k=count)  # so few that they invite guesses

    def prompt(self):
        pick, text = self.chance.choice, self.chance.choice(self.texts[-5:])
        cut = pick([len(text), len(text), self.chance.randrange(len(text)), 63, 64, 65, 128])
        prompt = (text[:cut] + self.words(pick([0, 1, 2, 20, 70])))[: CONTEXT - 10] or self.words(1)
        self.texts.append(prompt)
        return prompt

    def options(self):
        pick = self.chance.choice
        style = [{"logprobs": 1}, {"logprobs": 1, "repeat_penalty": 1.3, "frequency_penalty": 0.2}]
        style.append({"schema": re.compile("([de]{3} forced words )+x")})
        return pick(style) | {
            "seed": pick(range(9)),
            "max_tokens": pick([1, 6, 20]),
            "logit_bias": dict.fromkeys(range(70, 73), 4),
            "cache": pick([True, True, True, False]),
            "cache_scope": pick([None, None, "one", "one", "another"]),
        }

    def streams(self, model):
        with engine_held():
            calls = [(self.prompt(), self.options()) for _ in range(self.chance.randint(1, 4))]
            streams = [model.generate_stream(prompt, **options) for prompt, options in calls]
        if self.chance.random() < 0.4:
            next(streams[-1], None)
            streams.pop(0).close()
            calls.pop(0)
        for stream, (prompt, options) in zip(streams, calls, strict=True):
            assert outcome(stream.reply) == afresh(self.fresh, prompt, **options)
            self.texts.append(prompt + stream.reply.tokens)
        return [stream.reply for stream in streams]

    def turn(self, model):
        """The chat soon outgrows the context, and at times its last reply is taken back."""
        if len(self.messages) > 1 and self.chance.random() < 0.3:
            del self.messages[-2:]
        question = model.detokenize(self.words(self.chance.choice([3, 90])))
        self.messages.append({"role": "user", "content": question})
        options = self.options()
        reply = model.chat(self.messages, overflow="trim", **options)
        kept = self.messages[:1] + self.messages[1 + reply.dropped_messages :]
        assert outcome(reply) == afresh(self.fresh, kept, **options)
        self.messages.append(reply.message)
        return reply

    def readings(self, model):
        context, text = self.prompt(), self.words(5)
        expected = self.fresh.score(context + text).logprobs[-5:]
        assert model.score(text, context=context).logprobs == expected
        assert np.array_equal(model.embed([context]), self.fresh.embed([context]))


def interrupt_at_random(monkeypatch, model, chance):
    """The step has written all its state by then, which is the worst case."""
    runner = model._gateway.scheduler.runner

    def step(*arguments):
        rows = Runner.step(runner, *arguments)
        if chance.random() < 0.04:
            raise InterruptedError
        return rows

    monkeypatch.setattr(runner, "step", step)


def live(seed, folder, cache_dir, monkeypatch):
    """Replies from three loads in turn: as it comes, short of memory, and with a draft model."""
    fix_costs(monkeypatch)
    settings, replies = {"kv_type": ["F16", "Q8_0"][seed % 2], "context_length": CONTEXT}, []
    with load(folder, **settings) as fresh:
        history = History(seed, fresh)
        for short, draft in (False, None), (True, None), (False, folder):
            with load(folder, cache_dir=cache_dir, draft=draft, **settings) as model:
                # The first grammar needs the engine, which `streams` holds.
                model.generate([5], schema=re.compile("x"), cache=False)
                interrupt_at_random(monkeypatch, model, random.Random(seed))
                if short:
                    runner = model._gateway.scheduler.runner
                    pool_of(model).limit = state_bytes(runner.layout, CONTEXT, runner.rows)
                for _ in range(4):
                    replies += [*history.streams(model), history.turn(model)]
                    history.readings(model)
    return replies


@pytest.mark.parametrize(("seed", "name"), [*enumerate(MODELS)])
def test_no_state_leaks_between_calls(seed, name, folders, tmp_path, monkeypatch):
    family, changes = MODELS[name]
    replies = live(seed, folders(family, **changes), tmp_path, monkeypatch)
    assert any(reply.usage.cached_tokens for reply in replies)
    assert any(reply.dropped_messages for reply in replies)
    assert any(reply.timings.accepted_tokens for reply in replies)
    assert any(reply.timings.accepted_tokens < reply.timings.drafted_tokens for reply in replies)
