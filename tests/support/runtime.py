"""Ways to watch and steer the scheduler."""

import random
import subprocess
import sys
import textwrap
import threading
from contextlib import contextmanager

import pyengine
from pyengine.native.state import FULL_KV
from pyengine.runtime.engine import engine
from pyengine.runtime.runner import Runner
from pyengine.runtime.speculation import StepCosts
from pyengine.sampling import Sampler

# Plain, windowed and recurrent state.
KINDS = ["llama", "gemma3", "lfm2"]
# Logprobs show an error in the state that is too small to change a token.
EXACT = {"max_tokens": 8, "seed": 1, "logprobs": 1, "ignore_eos": True}


def random_tokens(count, seed=0):
    return random.Random(seed).choices(range(3, 288), k=count)


def outcome(reply):
    return reply.tokens, reply.text, reply.logprobs, reply.finish_reason


def afresh(model, prompt, **options):
    """What the model gives with no cache, no drafts and no company."""
    call = model.chat if isinstance(prompt[0], dict) else model.generate
    return outcome(call(prompt, **options | {"cache": False, "speculate": False}))


def load(folder, **settings):
    return pyengine.load(folder, **{"threads": 1} | settings)


def scheduler_of(model):
    return model._gateway.scheduler


def pool_of(model):
    return scheduler_of(model).pool


def run(scheduler, requests):
    scheduler.submit(requests)
    for request in requests:
        request.ending.wait(request.has_ended)
        if request.error:
            raise request.error


def layout_of(model):
    return scheduler_of(model).runner.layout


def page_bytes_of(model):
    return layout_of(model).block_bytes[FULL_KV]


def held(model):
    """Bytes of state, between two steps."""
    return engine.call(lambda: pool_of(model).used)


def record_steps(monkeypatch):
    """A list that gets, for each step from now on, the number of tokens in each segment."""
    steps, step = [], Runner.step

    def recording(self, segments, *rest):
        steps.append([len(segment.tokens) for segment in segments])
        return step(self, segments, *rest)

    monkeypatch.setattr(Runner, "step", recording)
    return steps


def script(monkeypatch, tokens):
    """Make every reply consist of `tokens`, whatever the logits."""
    monkeypatch.setattr(
        Sampler, "sample", lambda self, logits, reply, mask=None: tokens[len(reply)]
    )


def fix_costs(monkeypatch):
    """Make drafting cheap, and independent of the clock."""

    def record(self, rows, seconds):
        self.ratios, self.one_row_seconds = [1 + rows / 100 for rows in range(33)], 1000.0

    monkeypatch.setattr(StepCosts, "record", record)


@contextmanager
def engine_held():
    """What is submitted meanwhile arrives all at once."""
    released = threading.Event()
    engine.post(released.wait)
    try:
        yield
    finally:
        released.set()


def in_child(program, *arguments):
    """The output of a program that must succeed and write no errors."""
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout
