"""Pictures and bidirectional texts, from a request down to the kernels."""

import math

import numpy as np
import pytest
from support.insets import WIDTH, Reading, forward, picture, reference
from support.runtime import record_steps, run

from pyengine.native import Plan
from pyengine.runtime.insets import Inset
from pyengine.runtime.runner import Runner
from pyengine.runtime.scheduler import Scheduler
from pyengine.runtime.store import PrefixStore

TOKENS = np.random.default_rng(1).integers(0, WIDTH, 600).tolist()
F16_ERROR = 3e-3  # of keys and values in the cache, over two layers


def scheduler(cache_dir=None):
    values = forward()
    plan = Plan([values["logits"]], rows=300)
    store = cache_dir and PrefixStore(cache_dir, "model", plan.layout)
    return Scheduler(Runner(plan, values, 1, lambda: None), math.inf, math.inf, store)


def read(scheduler, *arguments, **options):
    run(scheduler, [reading := Reading(*arguments, **options)])
    return reading


@pytest.mark.parametrize("wanted", [1, 600])
@pytest.mark.parametrize("bidirectional", [True, False])
def test_pictures_in_a_causal_prompt(bidirectional, wanted):
    insets = [
        picture(5, 3, 4, bidirectional=bidirectional),
        picture(200, 14, 20, bidirectional=bidirectional),
    ]
    found = read(scheduler(), TOKENS, insets, wanted, side_outputs=("early",))
    for name, expected in reference(TOKENS, insets).items():
        np.testing.assert_allclose(found.rows[name], expected[-wanted:], atol=F16_ERROR)


def test_bidirectional_texts_are_packed_and_keep_their_bits(monkeypatch):
    def readings():
        return [Reading(TOKENS[:n], [Inset(0, n)], 1) for n in (7, 300, 1, 90, 150)]

    alone, together = readings(), readings()
    for reading in alone:
        run(scheduler(), [reading])
        expected = reference(reading.tokens, reading.insets)["logits"][-1:]
        np.testing.assert_allclose(reading.rows["logits"], expected, atol=F16_ERROR)
    steps = record_steps(monkeypatch)
    run(scheduler(), together)
    assert [each.rows for each in together] == [each.rows for each in alone]
    assert sorted(map(sorted, steps)) == [[1, 7, 90, 150], [300]]


@pytest.mark.parametrize("on_disk", [False, True])
def test_state_is_reused_only_for_the_same_picture(on_disk, tmp_path):
    shared = scheduler()

    def cached_tokens(inset):
        current = scheduler(tmp_path) if on_disk else shared
        reading = read(current, TOKENS[:257], [inset], 1, cache=True)
        assert reading.rows == read(scheduler(), TOKENS[:257], [inset], 1).rows
        return reading.cached_tokens

    assert cached_tokens(picture(64, 10, 12)) == 0
    assert cached_tokens(picture(64, 10, 12)) == 256
    assert cached_tokens(picture(64, 10, 12, seed=1)) == 64
    assert cached_tokens(picture(64, 12, 10)) == 64
    assert cached_tokens(picture(64, 10, 12, bidirectional=False)) == 64


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"insets": [Inset(0, 301)]}, "a step takes 300"),
        ({"insets": [Inset(0, 9), Inset(8, 12)]}, "in order and apart"),
        ({"insets": [Inset(0, 9, rows=np.zeros((8, WIDTH)))]}, "a row for each"),
        ({"insets": [Inset(0, 9, rows=np.zeros((9, 5)))]}, "5 wide"),
        ({"insets": [], "side_outputs": ("late",)}, "no output 'late'"),
    ],
)
def test_a_request_that_cannot_run_fails_alone(options, message):
    good = Reading(TOKENS[:9], [], 1)
    with pytest.raises(ValueError, match=message):
        run(scheduler(), [good, Reading(TOKENS, wanted=1, **options)])
    assert good.complete
