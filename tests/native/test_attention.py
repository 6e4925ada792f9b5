import gguf
import numpy as np
import pytest
from support.native import State, evaluate, given

from pyengine.native import Executor, Plan, ops


def as_cached(values, kv_type, head_size):
    if kv_type == "F16":
        return values.astype(np.float16)
    heads = np.pad(values.reshape(-1, head_size), ((0, 0), (0, -head_size % 32)))
    kind = gguf.GGMLQuantizationType.Q8_0
    rounded = gguf.quants.dequantize(gguf.quants.quantize(heads, kind), kind)
    return rounded[:, :head_size].reshape(values.shape)


def reference(queries, keys, values, head_size, window, cap, key_ranges=None):
    tokens, group = len(queries), queries.shape[1] // keys.shape[1]
    q, k, v = (
        x.astype(np.float64).reshape(tokens, -1, head_size).transpose(1, 0, 2)
        for x in (queries, keys, values)
    )
    scores = q @ k.repeat(group, axis=0).transpose(0, 2, 1) * 0.3
    scores = np.tanh(scores / cap) * cap if cap else scores
    age = np.arange(tokens)[:, None] - np.arange(tokens)
    first, end = (
        (0, np.arange(tokens)[:, None] + 1) if key_ranges is None else key_ranges.T[..., None]
    )
    seen = (
        (first <= np.arange(tokens)) & (np.arange(tokens) < end) & (abs(age) < (window or tokens))
    )
    scores[:, ~seen] = -np.inf
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    mixed = weights / weights.sum(axis=2, keepdims=True) @ v.repeat(group, axis=0)
    return mixed.transpose(1, 0, 2).reshape(tokens, -1)


@pytest.mark.parametrize("kv_type", ["F16", "Q8_0"])
@pytest.mark.parametrize(
    ("tokens", "heads", "group", "head_size", "window", "cap"),
    [
        (530, 1, 2, 64, None, None),
        (70, 3, 1, 20, None, 5.0),
        (300, 2, 5, 24, 100, None),
        (9, 1, 50, 96, 1, None),
    ],
)
def test_attention(target, random, kv_type, tokens, heads, group, head_size, window, cap):
    width = heads * head_size
    q, k, v = given(group * width), given(width), given(width)
    feeds = {x: random.standard_normal((tokens, x.width), np.float32) for x in (q, k, v)}
    output = ops.attend(q, ops.write_kv(k, v, head_size, window=window), 0.3, cap=cap)

    found = evaluate(output, feeds, target=target, kv_type=kv_type)
    cached = [as_cached(feeds[x], kv_type, head_size) for x in (k, v)]
    expected = reference(feeds[q], *cached, head_size, window, cap)
    np.testing.assert_allclose(found, expected, atol=2e-5)

    for chunk, threads in [(1, 1), (7, 2), (61, 3)]:
        how = {"chunk": chunk, "threads": threads, "kv_type": kv_type}
        np.testing.assert_array_equal(evaluate(output, feeds, target=target, **how), found)


def key_ranges(shape, length, random):
    positions = np.arange(length)
    first, end = np.zeros(length, int), positions + 1
    if shape == "bidirectional":
        end[:] = length
    elif shape == "block":
        end[length // 2 : length - 3] = length - 3
    else:
        first, end = random.integers(0, positions + 1), random.integers(positions, length) + 1
    return np.stack([first, end], axis=1)


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("shape", ["bidirectional", "block", "random"])
def test_key_ranges_give_the_same_bits_alone_and_packed(target, random, shape, window):
    q, k, v = given(72), given(24), given(24)
    output = ops.attend(q, ops.write_kv(k, v, 24, window=window), 0.3)
    plan = Plan([output], inputs=[q, k, v], rows=900)
    lengths = [9, 600, 1, 270]
    texts = [[random.standard_normal((n, x.width), np.float32) for x in (q, k, v)] for n in lengths]
    ranges = [key_ranges(shape, length, random) for length in lengths]

    def step(indices, threads, wanted=None):
        segments = [
            State(plan.layout).advance([0] * lengths[i], wanted, key_ranges=ranges[i])
            for i in indices
        ]
        inputs = [np.concatenate([texts[i][part] for i in indices]) for part in range(3)]
        return Executor(plan, threads, target).step(segments, inputs)[0]

    alone = [step([index], 1) for index in range(4)]
    for found, (queries, *cached), seen in zip(alone, texts, ranges, strict=True):
        cached = [each.astype(np.float16) for each in cached]
        expected = reference(queries, *cached, 24, window, None, seen)
        np.testing.assert_allclose(found, expected, atol=2e-5)
    np.testing.assert_array_equal(step(range(4), 2), np.concatenate(alone))
    np.testing.assert_array_equal(step(range(4), 2, wanted=1), [each[-1] for each in alone])


def test_the_cache_rounds_to_halves_as_numpy_does(target, random):
    bits = random.integers(0, 0x477F0000, (64, 64), np.uint32)
    bits[:48] = np.maximum(bits[:48], 0x33000000 + bits[:48] % 0x14000000)
    bits[::2] &= 0xFFFFF000  # ties
    values = bits.view(np.float32) * random.choice([-1, 1], bits.shape).astype(np.float32)
    zeros, v = given(64), given(64)
    output = ops.attend(zeros, ops.write_kv(zeros, v, 64, window=1), 1.0)
    found = evaluate(output, {zeros: np.zeros_like(values), v: values}, target=target)
    np.testing.assert_array_equal(found, values.astype(np.float16))
