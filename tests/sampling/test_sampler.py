import math
import tracemalloc

import numpy as np
import pytest

from pyengine.errors import Error, ModelFileError
from pyengine.sampling import Sampler, resolve_options, token_logprob
from pyengine.sampling import sampler as sampler_module
from pyengine.sampling.sampler import uniform

PLAIN = {"temperature": 1, "top_k": 0, "top_p": 1}
DRAWS = 2000


def sampler(size, prompt=(0,), **options):
    return Sampler(resolve_options(PLAIN | options), prompt, size)


def random_logits(size, spread=3.0):
    return spread * np.random.default_rng(size).standard_normal(size, np.float32)


@pytest.fixture
def distribution(monkeypatch):
    """Evenly spaced chances give each token its probability to within 1 / DRAWS."""

    def measure(logits, prompt=(0,), reply=(), **options):
        chances = iter((np.arange(DRAWS) + 0.5) / DRAWS)
        monkeypatch.setattr(sampler_module, "uniform", lambda seed, position: next(chances))
        chooser = sampler(len(logits), prompt, **options)
        tokens = [chooser.sample(logits, reply) for _ in range(DRAWS)]
        return np.bincount(tokens, minlength=len(logits)) / DRAWS

    return measure


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 8, 2, 4, 0]),
        ({"top_k": 1_000_000}, [1, 8, 2, 4, 0]),
        ({"temperature": 0.5}, [1, 64, 4, 16, 0]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [0, 8, 2, 4, 0]),
        ({"top_k": 1, "top_p": 0.5}, [0, 1, 0, 0, 0]),
        ({"top_p": 0}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.6}, [0, 8, 0, 4, 0]),
        ({"top_p": 0.6, "top_k": 2}, [0, 1, 0, 0, 0]),
        ({"min_p": 0.2}, [0, 8, 2, 4, 0]),
        ({"logit_bias": {1: -math.inf, 0: math.log(3)}}, [3, 0, 2, 4, 0]),
        ({"presence_penalty": math.log(2)}, [1, 8, 1, 2, 0]),
        ({"frequency_penalty": math.log(2)}, [1, 8, 1, 1, 0]),
        ({"repeat_penalty": 2, "repeat_last_n": 2}, [1, 8, 2, 2, 0]),
        ({"repeat_penalty": 2, "repeat_last_n": -1}, [1, 8**0.5, 2**0.5, 2, 0]),
        ({"repeat_penalty": 2, "repeat_last_n": 0}, [1, 8, 2, 4, 0]),
    ],
    ids=str,
)
def test_each_option_shapes_the_distribution(distribution, options, weights):
    logits = np.array([*np.log([1, 8, 2, 4]), -np.inf], np.float32)
    before = logits.copy()
    found = distribution(logits, [1], [2, 3, 3], **options)
    assert found == pytest.approx(np.array(weights) / sum(weights), abs=1 / DRAWS)
    assert np.array_equal(logits, before)


@pytest.mark.oracle
@pytest.mark.parametrize("spread", [1.0, 4.0])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.3},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95},
        {"top_p": 0.9},
        {"temperature": 1.5, "min_p": 0.02},
        {"top_k": 300, "top_p": 0.8, "min_p": 0.05, "repeat_penalty": 1.4, "repeat_last_n": -1},
        {"top_k": 20, "repeat_penalty": 1.2, "logit_bias": {3: 9.0, 4: -2.0}},
    ],
    ids=str,
)
def test_distributions_match_transformers(distribution, options, spread):
    import torch
    import transformers

    logits = random_logits(3000, spread)
    history = [*np.argsort(-logits)[:12:2].tolist(), 3, 3, 7]
    biases = {(token,): bias for token, bias in options.get("logit_bias", {}).items()}
    scores = torch.tensor(logits)[None]
    for processor, setting in [
        (transformers.SequenceBiasLogitsProcessor, biases),
        (transformers.RepetitionPenaltyLogitsProcessor, options.get("repeat_penalty")),
        (transformers.TemperatureLogitsWarper, options.get("temperature")),
        (transformers.TopKLogitsWarper, options.get("top_k")),
        (transformers.TopPLogitsWarper, options.get("top_p")),
        (transformers.MinPLogitsWarper, options.get("min_p")),
    ]:
        if setting:
            scores = processor(setting)(torch.tensor([history]), scores)
    expected = scores[0].double().softmax(0).numpy()
    found = distribution(logits, history[:4], history[4:], **options)
    order = np.argsort(-expected, kind="stable")
    assert np.abs(np.cumsum((found - expected)[order])).max() < 1 / DRAWS
    assert not found[expected == 0].any()


def test_the_tail_of_a_flat_distribution_is_reached(distribution):
    found = distribution(np.zeros(1500, np.float32), top_p=0.9)
    assert np.count_nonzero(found) == 1350


def test_a_token_depends_on_the_seed_and_the_position_alone():
    logits = random_logits(500, 0.1)

    def tokens(seed, lengths):
        chooser = sampler(500, seed=seed)
        return {length: chooser.sample(logits, [0] * length) for length in lengths}

    assert tokens(0, range(20)) == tokens(0, reversed(range(20)))
    assert tokens(0, range(20)) != tokens(1, range(20))
    assert tokens(None, range(20)) != tokens(None, range(20))
    assert len(set(tokens(0, range(20)).values())) > 15


def test_chances_are_uniform_and_unrelated_across_seeds_and_positions():
    chances = np.array([[uniform(seed, at) for at in range(100)] for seed in range(-50, 50)])
    counts, _ = np.histogram(chances, bins=20, range=(0, 1))
    assert ((counts - 500) ** 2 / 500).sum() < 43.8  # chi-squared with 19 degrees, at 0.1%
    for shifted in (
        np.roll(chances, 1, 0),
        np.roll(chances, 1, 1),
        np.roll(chances, (1, -1), (0, 1)),
    ):
        assert abs(np.corrcoef(chances.ravel(), shifted.ravel())[0, 1]) < 0.04


def test_a_mask_comes_before_top_k():
    logits = np.arange(100, dtype=np.float32)
    mask = np.where(logits < 5, 0, -np.inf).astype(np.float32)
    assert sampler(100, top_k=2).sample(logits, [], mask) in (3, 4)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 5, "repeat_penalty": 2}])
def test_logits_that_are_not_finite_are_an_error(bad, options):
    logits = random_logits(100)
    logits[57] = bad
    with pytest.raises(ModelFileError, match="not finite"):
        sampler(100, **options).sample(logits, [])


def test_biases_must_name_tokens_and_leave_one():
    with pytest.raises(ValueError, match="token 100"):
        sampler(100, logit_bias={100: 1})
    with pytest.raises(Error, match="logit_bias"):
        sampler(2, logit_bias={0: -math.inf, 1: -math.inf}).sample(random_logits(2), [])


def test_the_default_path_does_not_copy_the_vocabulary():
    logits = random_logits(250_000)
    chooser = Sampler(resolve_options({}), [1, 2, 3], len(logits))
    tracemalloc.start()
    chooser.sample(logits, [4, 5])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < logits.nbytes / 20


def test_logprobs_are_plain_numbers_of_the_unchanged_distribution():
    logits = np.log(np.array([1, 5, 4], np.float32)) + 30
    entry = token_logprob(logits, 0, 2, [b"\xf0\x9f", b"b", b"c"].__getitem__)
    assert (entry.token, entry.utf8, entry.text) == (0, b"\xf0\x9f", "\ufffd")
    assert [(other.token, other.text) for other in entry.top] == [(1, "b"), (2, "c")]
    logprobs = [each.logprob for each in (entry, *entry.top)]
    assert np.exp(logprobs) == pytest.approx([0.1, 0.5, 0.4], abs=1e-5)
    assert {type(logprob) for logprob in logprobs} == {float}
