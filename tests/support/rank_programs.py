"""What the ranks of a test's job run: `rank_programs.py FUNCTION ARGUMENT...`."""

import json
import math
import os
import sys
import time
from contextlib import closing, suppress
from pathlib import Path

import pytest
from mpi4py import MPI
from mpi4py.MPI import COMM_WORLD as WORLD

import pyengine
from pyengine.native import Plan
from pyengine.runtime.engine import engine
from pyengine.runtime.loading import blueprint
from pyengine.runtime.pipeline.ring import Ring
from pyengine.runtime.pipeline.stages import PipelineRunner, serve_stage
from pyengine.runtime.runner import Runner
from pyengine.runtime.scheduler import Scheduler
from support import insets
from support.runtime import (
    EXACT,
    fix_costs,
    load,
    outcome,
    page_bytes_of,
    pool_of,
    random_tokens,
    run,
)


def say(result):
    print(json.dumps(result), flush=True)


def workout(model):
    """Every way in which state is shared, copied, rewound and dropped."""
    document = random_tokens(300)
    prompts = [document[: 90 + 29 * i] + random_tokens(5, i) for i in range(7)]
    batch = [outcome(reply) for reply in model.generate_batch(prompts, **EXACT)]
    with model.generate_stream(document[:50], max_tokens=500, ignore_eos=True) as abandoned:
        next(iter(abandoned))
    first = model.generate(document, **EXACT)
    second = model.generate([*document, *first.tokens, 5, 6], **EXACT)
    assert second.usage.cached_tokens >= len(document)
    drafted = model.generate([7, 8, 9] * 20, **EXACT | {"max_tokens": 24})
    return {
        "logits": model.logits(document[:150]).tobytes(),
        "hidden": model.embed([document[:140], document[:9]]).tobytes(),
        "batch": batch,
        "after a cancellation": outcome(model.generate(document[:60], **EXACT)),
        "resumed": (outcome(first), outcome(second)),
        "drafted": (outcome(drafted), drafted.timings.drafted_tokens > 0),
        "chat": outcome(model.chat("Hello", **EXACT)),
    }


def compare(*cases):
    """For each model, the parts of the workout that differ from one process's."""
    fix_costs(pytest.MonkeyPatch())
    for settings in map(json.loads, cases):
        with suppress(SystemExit), load(**settings, comm=WORLD) as model:
            with load(**settings | {"split": None}) as alone:
                ours, theirs = workout(model), workout(alone)
            assert ours["drafted"][1]
            layers = [stage.layers for stage in model.info.stages]
            say({"differing": [key for key in ours if ours[key] != theirs[key]], "layers": layers})


def overlap(folder):
    """The most steps that were under way at once, and what a tight limit does to replies."""
    launch, land, events = PipelineRunner.launch, PipelineRunner.land, []
    PipelineRunner.launch = lambda *arguments: (events.append(1), launch(*arguments))[1]
    PipelineRunner.land = lambda *arguments: (events.append(-1), land(*arguments))[1]

    def most_at_once(prompts):
        events.clear()
        replies = model.generate_batch(prompts, **EXACT | {"max_tokens": 80, "cache": False})
        most = max(sum(events[:end]) for end in range(len(events)))
        return most, [outcome(reply) for reply in replies]

    with load(folder, comm=WORLD) as model:
        prompts = [[token] for token in range(3, 11)]
        prefill, _ = most_at_once([random_tokens(900)])
        streams, roomy = most_at_once(prompts)
        pool_of(model).limit = 9 * page_bytes_of(model)
        same = most_at_once(prompts)[1] == roomy
        with pytest.raises(ValueError):
            model.generate([10**6])
        left = engine.call(lambda: pool_of(model).used)
        say({"prefill": prefill, "streams": streams, "same when tight": same, "left": left})


def pictures():
    """Whether a prompt with insets gives the same over two ranks as in one process."""
    values = insets.forward()
    early, logits = values["early"], values["logits"]
    plans = [Plan([logits], inputs=[early]), Plan([early])]
    with closing(Ring(WORLD, 30)) as ring:
        if WORLD.rank:
            serve_stage(ring, plans[1], 1, lambda: None)
            return
        split = PipelineRunner(ring, plans, Runner(plans[0], values, 1, lambda: None))
        rows = []
        for runner in split, Runner(Plan([logits]), values, 1, lambda: None):
            shown = [insets.picture(3, 2, 5), insets.picture(100, 9, 9, seed=1)]
            reading = insets.Reading([7] * 300, shown, 2)
            run(Scheduler(runner, math.inf, 0, None), [reading])
            rows.append(reading.rows)
        say(rows[0] == rows[1])


def refusals(*cases):
    """Each case has the settings of each rank."""
    for case in map(json.loads, cases):
        settings = case[WORLD.rank]
        blueprint.__version__ = settings.pop("version", pyengine.__version__)
        with pytest.raises(pyengine.Error) as refusal:
            load(**settings, comm=WORLD)
        if WORLD.rank == 0:
            say(str(refusal.value))


def hold(folder, timeout, length):
    """Fill the context and report; then, at a word from the test, generate for ever."""
    processes = WORLD.gather(os.getpid())
    settings = {"context_length": int(length), "rank_timeout": float(timeout)}
    model = load(Path(folder), comm=WORLD, **settings)  # left open, for the exit to close
    reply = model.generate(random_tokens(int(length) - 8), **EXACT)
    memory = [vars(stage.memory) for stage in model.info.stages]
    say({"processes": processes, "memory": memory, "tokens": reply.tokens})
    if sys.stdin.readline():
        while True:
            model.generate([5], ignore_eos=True)


def finalize(folder):
    model = load(folder, comm=WORLD)
    say(len(model.generate([5], **EXACT).tokens))
    MPI.Finalize()
    time.sleep(0.1)  # in which a ring that was still moving would call MPI
    model.close()


def absent(folder):
    if WORLD.rank:
        time.sleep(60)
    load(folder, comm=WORLD, rank_timeout=1)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
