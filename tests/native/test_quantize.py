"""The quantizers, judged by the gguf package's decoders."""

import gguf
import numpy as np
import pytest

from pyengine.native.quantize import SOURCE_TYPES, TARGET_TYPES, encode

# The steps between a type's levels, from end to end.
STEPS = {
    "Q8_0": 254, "Q6_K": 63, "Q5_K": 31, "Q5_1": 31, "Q5_0": 31,
    "Q4_K": 15, "IQ4_NL": 15, "Q4_0": 15,
}  # fmt: skip
ROUNDED = ["Q8_0", "Q5_1", "Q5_0", "Q4_0"]


def weights(seed=0, rows=64):
    return 0.05 * np.random.default_rng(seed).standard_t(6, (rows, 256)).astype(np.float32)


def encoded(values, target, source="F32"):
    return encode(np.ascontiguousarray(values).reshape(-1).view(np.uint8), source, target)


def decoded(blocks, dtype):
    return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype]).reshape(-1, 256)


def error(values, target):
    return np.sqrt(np.mean(np.square(decoded(encoded(values, target), target) - values)))


def reference_error(values, dtype):
    blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype])
    return np.sqrt(np.mean(np.square(decoded(blocks, dtype) - values)))


def test_every_block_type_is_tested():
    assert set(TARGET_TYPES) == {*STEPS, *SOURCE_TYPES}


@pytest.mark.parametrize("target", [*ROUNDED, "F32", "F16", "BF16"])
def test_rounding_gives_the_bytes_of_the_gguf_package(target):
    expected = gguf.quants.quantize(weights(), gguf.GGMLQuantizationType[target])
    differing = encoded(weights(), target) != expected.reshape(-1).view(np.uint8)
    assert differing.sum() <= (2 if target == "Q8_0" else 0)  # a near tie may go either way


@pytest.mark.parametrize(
    ("target", "rival", "share"),
    [
        ("Q4_K", "Q4_1", 0.95),
        ("Q5_K", "Q5_1", 0.95),
        ("IQ4_NL", "Q4_0", 0.9),
        ("Q6_K", "Q5_0", 0.45),
    ],
)
def test_searching_beats_rounding(target, rival, share):
    assert error(weights(), target) < share * reference_error(weights(), rival)


AWKWARD = {
    "constant": lambda base: np.full_like(base, 0.37),
    "negative constant": lambda base: np.full_like(base, -0.37),
    "positive": lambda base: np.abs(base) + 1,
    "negative": lambda base: -np.abs(base) - 1,
    "sparse": lambda base: base * (np.abs(base) > 0.15),
    "outliers": lambda base: np.where(np.arange(256) == 77, 500, base),
    "two values": np.sign,
    "uneven groups": lambda base: base * np.repeat(np.logspace(-6, 1, 8), 32),
    "the largest": lambda base: base / np.abs(base).max(1, keepdims=True) * 65504,
}


@pytest.mark.parametrize("target", STEPS)
@pytest.mark.parametrize("kind", AWKWARD)
def test_awkward_weights_land_within_a_step(target, kind):
    values = AWKWARD[kind](weights()).astype(np.float32)
    missed = np.abs(decoded(encoded(values, target), target) - values)
    step = 2 * np.abs(values).max(1, keepdims=True) / STEPS[target]
    assert (missed <= 1.25 * step).all()


@pytest.mark.parametrize("target", STEPS)
@pytest.mark.parametrize("size", [0, 1e-44, 1e-38, 1e-21, 1e-19, 1e-12, 1e-9])
def test_vanishing_weights_become_zeros(target, size):
    assert not decoded(encoded(weights() * np.float32(size), target), target).any()


def test_every_half_widens_and_narrows_as_in_numpy():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    assert encoded(halves, "F32", "F16").tobytes() == halves.astype(np.float32).tobytes()
    ordered = np.sort(halves.astype(np.float32))
    ties = (ordered[1:] + ordered[:-1]) / 2
    for values in ordered, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf):
        assert encoded(values, "F16").tobytes() == values.astype(np.float16).tobytes()


@pytest.mark.parametrize("source", SOURCE_TYPES)
@pytest.mark.parametrize("target", ["Q8_0", "Q4_K"])
def test_a_source_at_an_odd_address_counts_as_its_floats(source, target):
    stored = encoded(weights(rows=5), source)
    odd = np.concatenate([np.zeros(1, np.uint8), stored])[1:]
    assert np.array_equal(encode(odd, source, target), encoded(decoded(stored, source), target))


@pytest.mark.parametrize("target", TARGET_TYPES)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("source", SOURCE_TYPES)
def test_weights_that_are_not_finite_are_refused(source, bad, target):
    values = weights(rows=5)
    values[-1, -1] = bad
    stored = gguf.quants.quantize(values, gguf.GGMLQuantizationType[source])
    with pytest.raises(FloatingPointError, match="NaN, infinite"):
        encoded(stored, target, source)


@pytest.mark.parametrize("target", ["F16", *STEPS])
def test_weights_too_large_for_a_half_are_refused(target):
    with pytest.raises(FloatingPointError, match="65504"):
        encoded(np.full(256, -7e4, np.float32), target)


def test_partial_blocks_and_unknown_types_are_refused():
    with pytest.raises(ValueError, match="whole blocks of Q4_K"):
        encoded(np.zeros(288, np.float32), "Q4_K")
    with pytest.raises(ValueError, match="cannot encode F32 as Q2_K"):
        encoded(weights(), "Q2_K")
