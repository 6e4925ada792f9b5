"""Each operation on each target, against its definition in float64."""

import math

import numpy as np
import pytest
from support.native import evaluate, float_matrix, given

from pyengine.native import all_finite, ops, top_k


def run(function, *arrays, **how):
    feeds = {given(array.shape[1]): array.astype(np.float32) for array in arrays}
    return evaluate(function(*feeds), feeds, **how)


def normal(random, *shape):
    return random.standard_normal(shape, np.float32).astype(np.float64)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=2e-6)


ACTIVATIONS = {
    "exp": np.exp,
    "tanh": np.tanh,
    "relu_squared": lambda x: np.maximum(x, 0) ** 2,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "softplus": lambda x: np.logaddexp(0, x),
    "gelu": lambda x: x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2))),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(target, name):
    extremes = [-500, -80, 80, np.nan] + ([] if name == "exp" else [500, 1e6])
    x = np.concatenate([np.linspace(-12, 12, 769), extremes])[None]
    with np.errstate(all="ignore"):
        expected = ACTIVATIONS[name](x)
    assert_close(run(lambda x: ops.activate(x, name), x, target=target), expected)


def test_arithmetic_and_columns(target, random):
    a, b, bias = normal(random, 3, 42), normal(random, 3, 18), normal(random, 18)
    found = run(
        lambda a, b: ops.take(a, 2, 5, every=7) * b * 0.5 + bias + a[5:23], a, b, target=target
    )
    assert_close(found, a.reshape(3, 6, 7)[..., 2:5].reshape(3, 18) * b * 0.5 + bias + a[:, 5:23])


def test_norms(target, random):
    x, gain = normal(random, 4, 3, 21) + 2, normal(random, 21)
    found = run(lambda x: ops.rms_norm(x, gain, 0.1), x.reshape(4, -1), target=target)
    expected = x / np.sqrt((x**2).mean(axis=2, keepdims=True) + 0.1) * gain
    assert_close(found, expected.reshape(4, -1))

    row = x[:, 0]
    expected = (row - row.mean(1, keepdims=True)) / np.sqrt(row.var(1, keepdims=True) + 0.1) * gain
    assert_close(run(lambda x: ops.layer_norm(x, gain, 0.1), row, target=target), expected)


def test_a_norm_that_overflows_is_not_zero(target):
    found = run(lambda x: ops.rms_norm(x, np.ones(8), 0.1), np.full((1, 8), 1e30), target=target)
    assert np.isnan(found).all()


@pytest.mark.parametrize("pairs", ["adjacent", "halves"])
def test_rope_turns_the_leading_values(target, random, pairs):
    x, frequencies = normal(random, 9, 2, 50), 2.0 ** -np.arange(21)
    angles = ops.rotation(frequencies, 1.5)
    found = run(lambda x: ops.rope(x, angles, 50, pairs=pairs), x.reshape(9, -1), target=target)
    real, imaginary = {
        "adjacent": (slice(0, 42, 2), slice(1, 42, 2)),
        "halves": (slice(0, 21), slice(21, 42)),
    }[pairs]
    turn = 1.5 * np.exp(1j * np.arange(9)[:, None, None] * frequencies)
    turned = (x[..., real] + 1j * x[..., imaginary]) * turn
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    assert_close(found, x.reshape(9, -1))


@pytest.mark.parametrize(("chunk", "threads"), [(1, 1), (4, 2)])
def test_convolution(target, random, chunk, threads):
    x, taps = normal(random, 11, 1030), normal(random, 1030, 4)
    found = run(lambda x: ops.convolve(x, taps), x, target=target, chunk=chunk, threads=threads)
    history = np.pad(x, ((3, 0), (0, 0)))
    assert_close(found, sum(history[tap : tap + 11] * taps[:, tap] for tap in range(4)))


@pytest.mark.parametrize("sharing", ["neighbours", "cyclic"])
def test_delta_rule(target, random, sharing):
    q, k, v = normal(random, 7, 2, 12) / 4, normal(random, 7, 2, 12) / 4, normal(random, 7, 6, 85)
    decay, rate = random.random((2, 7, 6))
    found = run(
        lambda *inputs: ops.delta_rule(*inputs, 12, sharing=sharing),
        *(x.reshape(7, -1) for x in (q, k, v, decay, rate)),
        target=target,
        chunk=3,
        threads=2,
    )
    expected = np.zeros_like(v)
    for head in range(6):
        state, shared = np.zeros((12, 85)), head // 3 if sharing == "neighbours" else head % 2
        for t in range(7):
            state *= decay[t, head]
            state += np.outer(k[t, shared], rate[t, head] * (v[t, head] - k[t, shared] @ state))
            expected[t, head] = q[t, shared] @ state
    assert_close(found, expected.reshape(7, -1))


@pytest.mark.parametrize("renormalize", [False, True])
def test_experts(target, random, renormalize):
    x, scores = normal(random, 40, 20), normal(random, 40, 7).round()  # with ties
    ups, downs = normal(random, 7, 35, 20) / 4, normal(random, 7, 20, 35) / 6

    def layer(x, scores):
        routing = ops.route(scores, 3, renormalize=renormalize)
        hidden = ops.expert_linear(x, [float_matrix(up) for up in ups], routing)
        outputs = ops.expert_linear(hidden, [float_matrix(down) for down in downs], routing)
        return ops.mix(outputs, routing)

    expected = np.zeros_like(x)
    for t in range(40):
        chosen = np.argsort(-scores[t], kind="stable")[:3]
        total = np.exp(scores[t, chosen] if renormalize else scores[t]).sum()
        expected[t] = sum(np.exp(scores[t, e]) / total * downs[e] @ ups[e] @ x[t] for e in chosen)
    found = run(layer, x, scores, target=target, threads=2)
    assert_close(found, expected)
    np.testing.assert_array_equal(run(layer, x, scores, target=target, chunk=1), found)


def test_a_value_of_width_one_scales_a_row(target, random):
    x, gate = normal(random, 5, 37), normal(random, 5, 1)
    assert_close(run(lambda x, gate: x * gate, x, gate, target=target), x * gate)


def test_each_expert_may_have_a_scale(target, random):
    scores, results, scales = normal(random, 9, 7), normal(random, 9, 2, 20), normal(random, 7)

    def layer(results, scores):
        return ops.mix(results, ops.route(scores, 2, renormalize=True, scales=scales))

    chosen = np.argsort(-scores, axis=1)[:, :2]
    weights = np.exp(np.take_along_axis(scores, chosen, axis=1))
    weights = weights / weights.sum(axis=1, keepdims=True) * scales[chosen]
    found = run(layer, results.reshape(9, -1), scores, target=target)
    assert_close(found, (weights[..., None] * results).sum(axis=1))


@pytest.mark.parametrize("k", [0, 1, 2, 40, 999, 5000])
def test_top_k_is_a_stable_sort(random, k):
    logits = random.standard_normal(1003, np.float32).round(1)
    logits[::7] = -np.inf
    assert top_k(logits, k).tolist() == np.argsort(-logits, kind="stable")[:k].tolist()


@pytest.mark.parametrize("place", [0, 500, 1002])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_bad_logits_are_noticed(place, bad):
    logits = np.zeros(1003, np.float32)
    assert all_finite(logits)
    logits[place] = bad
    assert not all_finite(logits)
    with pytest.raises(FloatingPointError):
        top_k(logits, 3)
