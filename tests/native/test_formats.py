"""Every weight format on every target, against the gguf package and float64."""

import gguf
import numpy as np
import pytest
from support.native import Matrix, before_guard_page, evaluate, given

from pyengine.errors import ModelFileError, UnsupportedModelError
from pyengine.native import WEIGHT_TYPES, ops
from pyengine.native.weights import decoded

EPSILON = np.finfo(np.float32).eps
FLOAT_TYPES = ("F32", "F16", "BF16")
STORED_TYPES = [name for name in WEIGHT_TYPES if name != "F16_AS_INT16"]
every_type = pytest.mark.parametrize("dtype", STORED_TYPES)


def dequantize(blocks, dtype):
    if dtype == "Q1_0":  # which the gguf package cannot read
        signs = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little") * 2.0 - 1
        return blocks[:, :2].copy().view(np.float16) * signs
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype])


def random_matrix(random, dtype, rows, columns, fills=None):
    """Arbitrary bits, or runs of the bytes in `fills`, in blocks of ordinary magnitude."""
    if dtype in FLOAT_TYPES:
        values = random.standard_normal((rows, columns), np.float32)
        data = gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype]).view(np.uint8)
        exact = dequantize(data, dtype)
    else:
        size, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
        pool = random.integers(0, 256, (1024, block_bytes), np.uint8)
        if fills:
            filled = random.random(pool.shape) > 2 / block_bytes
            pool = np.where(filled, random.choice(fills, (1024, 1)), pool).astype(np.uint8)
        with np.errstate(all="ignore"):
            values = dequantize(pool, dtype)
        peaks = np.abs(values).max(axis=1)
        chosen = random.choice(
            np.flatnonzero((peaks > 1e-6) & (peaks < 1e8)), rows * columns // size
        )
        data, exact = pool[chosen], values[chosen]
    matrix = Matrix("weights", dtype, (rows, columns), before_guard_page(data.ravel()))
    return matrix, exact.reshape(rows, columns).astype(np.float64)


def representable_inputs(random, tokens, columns, extreme=False):
    """Inputs that int8 holds exactly, so that only the sums can differ from float64."""
    blocks = (tokens, -(-columns // 32))
    codes = random.integers(-127, 128, (*blocks, 32))
    codes[..., 0] = 127
    if extreme:
        codes[:] = random.choice([-127, 127], (*blocks, 1))
    scaled = codes * 2.0 ** random.integers(-9, -5, (*blocks, 1))
    return scaled.reshape(tokens, -1)[:, :columns].astype(np.float32)


def product(matrix, inputs, precise=False, **how):
    x = given(matrix.shape[1])
    return evaluate(ops.linear(x, matrix, precise=precise), {x: inputs}, **how)


def assert_product(found, inputs, exact):
    # Float32 rounding, on the size of the terms and not of their cancelled sum.
    allowed = 16 * EPSILON * (np.abs(inputs) @ np.abs(exact).T)
    assert (np.abs(found - inputs @ exact.T) <= allowed).all()


def test_every_type_that_gguf_reads_has_a_kernel():
    assert {kind.name for kind in gguf.quants._type_traits} <= set(WEIGHT_TYPES)


@every_type
def test_rows_decode_as_gguf_decodes_them(dtype, target, random):
    matrix, exact = random_matrix(random, dtype, 37, 512)
    rows = evaluate(ops.embed(matrix), {}, tokens=list(range(37)), target=target)
    np.testing.assert_array_equal(rows, exact.astype(np.float32))


@every_type
def test_a_long_row_decodes_through_all_lanes(dtype, target, random):
    columns = 37 * WEIGHT_TYPES[dtype].block_values - 3 * (dtype in FLOAT_TYPES)
    matrix, exact = random_matrix(random, dtype, 2, columns)
    rows = evaluate(ops.embed(matrix), {}, tokens=[0, 1], target=target)
    np.testing.assert_array_equal(rows, exact.astype(np.float32))


@pytest.mark.parametrize("dtype", [name for name in STORED_TYPES if name not in FLOAT_TYPES])
@pytest.mark.parametrize("blocks", [1, 16, 1043])
def test_a_tensor_decodes_as_gguf_decodes_it(dtype, blocks, random):
    matrix, exact = random_matrix(random, dtype, blocks, WEIGHT_TYPES[dtype].block_values)
    np.testing.assert_array_equal(decoded(matrix), exact.ravel())


@every_type
@pytest.mark.parametrize(("rows", "blocks", "tokens"), [(1, 1, 1), (3, 3, 2), (77, 0, 23)])
def test_products_at_awkward_shapes(dtype, target, random, rows, blocks, tokens):
    kind = WEIGHT_TYPES[dtype]
    columns = blocks * kind.block_values or 2304 + kind.block_values
    columns -= 3 if dtype in FLOAT_TYPES else 0
    matrix, exact = random_matrix(random, dtype, rows, columns)
    inputs = representable_inputs(random, tokens, columns)
    assert_product(product(matrix, inputs, target=target), inputs, exact)


@every_type
def test_extreme_codes_do_not_saturate(dtype, target, random):
    matrix, exact = random_matrix(random, dtype, 67, 256, fills=[0x00, 0xFF, 0x80, 0x7F, 0x77])
    inputs = representable_inputs(random, 13, 256, extreme=True)
    for chunk in (1, 13):
        assert_product(product(matrix, inputs, target=target, chunk=chunk), inputs, exact)


@every_type
def test_batching_and_threads_change_no_bit(dtype, target, random):
    columns = 1328 if dtype in FLOAT_TYPES else 1280  # floats are summed by panel: end within one
    matrix, _ = random_matrix(random, dtype, 83, columns)
    inputs = random.standard_normal((29, columns), np.float32)
    alone = product(matrix, inputs, target=target, chunk=1)
    for chunk, threads in [(2, 1), (9, 1), (10, 2), (11, 1), (29, 3)]:
        batched = product(matrix, inputs, target=target, chunk=chunk, threads=threads)
        np.testing.assert_array_equal(batched, alone)


def test_f16_as_int16_loses_only_the_bits_below_a_blocks_scale(target, random):
    halves = random.standard_normal((67, 256)) * 2.0 ** random.integers(-22, 12, (67, 1))
    halves = halves.astype(np.float16)
    halves[0] = 0
    halves[1] = np.finfo(np.float16).max
    matrix = Matrix("weights", "F16_AS_INT16", halves.shape, halves.view(np.uint8).ravel())
    inputs = np.eye(256, dtype=np.float32)
    found = product(matrix, inputs, target=target)
    peaks = np.abs(halves).reshape(67, -1, 32).max(axis=2).repeat(32, axis=1).astype(np.float64)
    assert (np.abs(found.T - halves) <= 2**-15 * peaks + EPSILON * np.abs(halves)).all()
    np.testing.assert_array_equal(product(matrix, inputs, target=target, chunk=1), found)


def test_inputs_round_to_the_nearest_code(target, random):
    identity = gguf.quants.quantize(
        127 * np.eye(64, dtype=np.float32), gguf.GGMLQuantizationType.Q8_0
    )
    matrix = Matrix("identity", "Q8_0", (64, 64), identity.ravel())
    inputs = random.standard_normal((50, 64), np.float32)
    inputs[0] = 0
    step = np.abs(inputs).reshape(50, 2, 32).max(axis=2).repeat(32, axis=1) / 127
    for precise, limit in [(False, 0.5001 * step), (True, 0.5001 * step / 250)]:
        found = product(matrix, inputs, precise, target=target) / 127
        assert (np.abs(found - inputs) <= limit + 4 * EPSILON * np.abs(inputs)).all()


def bfloats(values):
    data = gguf.quants.quantize(np.float32(values), gguf.GGMLQuantizationType.BF16)
    return Matrix("weights", "BF16", values.shape, data.ravel()), dequantize(data, "BF16")


def blockwise(reduce, values):
    return reduce(np.abs(values).reshape(len(values), -1, 32), axis=2).repeat(32, axis=1)


def scattered(random, rows):
    """Magnitudes that differ a thousandfold within a row, and far more between rows."""
    sizes = 10 ** random.uniform(0, 3, (rows, 64)) * 10 ** random.uniform(-20, 20, (rows, 1))
    return np.float32(random.standard_normal((rows, 64)) * sizes)


def test_bfloat_weights_keep_15_bits_of_their_blocks_largest(target, random):
    matrix, exact = bfloats(scattered(random, 50))
    lost = np.abs(product(matrix, np.eye(64, dtype=np.float32), target=target).T - exact)
    peaks = blockwise(np.max, exact)
    assert (lost <= np.where(np.abs(exact) > peaks / 128, 0, peaks * 2.0**-15)).all()


def test_bfloat_inputs_keep_15_bits_of_their_blocks_sum(target, random):
    inputs = scattered(random, 50)
    lost = np.abs(product(bfloats(np.eye(64))[0], inputs, target=target) - inputs)
    assert (lost <= 1.001 * 2.0**-15 * blockwise(np.sum, inputs)).all()


@pytest.mark.parametrize("count", [1, 2, 3, 32])
def test_the_largest_bfloat_codes_do_not_overflow(target, count):
    matrix, exact = bfloats(np.outer([1, -1], np.full(32, 255 / 128)))
    inputs = np.zeros((200, 32), np.float32)
    inputs[:, :count] = np.linspace(0.999, 1.001, 200)[:, None] / count
    np.testing.assert_allclose(product(matrix, inputs, target=target), inputs @ exact.T, 2.0**-11)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e38])
def test_a_bad_bfloat_weight_is_not_hidden(target, bad):
    matrix, _ = bfloats(np.where(np.eye(64), bad, 1))
    assert not np.isfinite(product(matrix, np.full((1, 64), 8, np.float32), target=target)).any()


@pytest.mark.parametrize("dtype", ["Q4_0", "BF16"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_input_is_not_hidden_by_quantization(target, random, bad, dtype):
    matrix, _ = random_matrix(random, dtype, 5, 64)
    inputs = np.ones((1, 64), np.float32)
    inputs[0, 41] = bad
    assert not np.isfinite(product(matrix, inputs, target=target)).any()


@pytest.mark.parametrize(
    ("dtype", "shape", "size", "error", "message"),
    [
        ("Q4_0", (4, 64), 143, ModelFileError, "143 bytes"),
        ("Q4_0", (4, 48), 108, ModelFileError, "inside a block"),
        ("Q4_0", (0, 64), 0, ModelFileError, "no matrix"),
        ("I32", (4, 64), 1024, UnsupportedModelError, "type I32"),
    ],
)
def test_unsound_matrices_never_reach_a_kernel(dtype, shape, size, error, message):
    matrix = Matrix("odd", dtype, shape, np.zeros(size, np.uint8))
    with pytest.raises(error, match=message):
        product(matrix, np.ones((1, shape[1]), np.float32))
