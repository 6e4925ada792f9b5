import gguf
import numpy as np
import pytest

from pyengine.checkpoints import DTYPES, Tensor
from pyengine.checkpoints.nemo.mosaic import joined, tiled
from pyengine.errors import ModelFileError, UnsupportedModelError

VALUES = np.random.default_rng(0).standard_normal((3, 4, 64), np.float32)


def quantized(dtype):
    blocks = gguf.quants.quantize(VALUES, gguf.GGMLQuantizationType[dtype])
    expected = gguf.quants.dequantize(blocks, gguf.GGMLQuantizationType[dtype])
    return Tensor("t", dtype, VALUES.shape, lambda: blocks), expected


def test_the_table_of_types_agrees_with_the_gguf_package():
    for name, dtype in DTYPES.items():
        if dtype.ggml_id is not None:
            kind = gguf.GGMLQuantizationType[name]
            assert dtype[:3] == (kind.value, *gguf.GGML_QUANT_SIZES[kind])


@pytest.mark.parametrize("dtype", ["F32", "F16", "BF16", "Q4_0", "Q8_0", "Q5_1"])
def test_rows_are_views_of_the_same_bytes(dtype):
    tensor, expected = quantized(dtype)
    assert np.array_equal(tensor.floats(), expected)
    assert np.array_equal(tensor[-1][1:3].floats(), expected[-1][1:3])
    assert np.shares_memory(tensor[1].data, tensor.data)


def test_slices_that_cannot_be_views_are_refused():
    tensor, _ = quantized("Q4_0")
    with pytest.raises(ValueError, match="step"):
        tensor[::2]
    with pytest.raises(ValueError, match="blocks"):
        tensor[0][0][1:33]
    with pytest.raises(IndexError):
        tensor[3]
    with pytest.raises(UnsupportedModelError, match="quantized"):
        tensor.items()


def test_transposing_twice_copies_nothing():
    tensor, expected = quantized("BF16")
    assert np.array_equal(tensor[0].transposed().floats(), expected[0].T)
    assert np.shares_memory(tensor.transposed().renamed("u").transposed().data, tensor.data)


def test_computed_bytes_are_shared_while_held_and_then_freed():
    loads = []
    tensor = Tensor("t", "F32", VALUES.shape, lambda: loads.append(1) or VALUES.copy())
    row = tensor[0].numpy()
    assert np.shares_memory(tensor.numpy(), row)
    assert len(loads) == 1
    del row
    tensor.numpy()
    assert len(loads) == 2


@pytest.mark.parametrize("array", [np.float64(2), np.zeros((0, 3), "i2"), np.array([True, False])])
def test_scalars_and_empty_arrays_round_trip(array):
    np.testing.assert_array_equal(Tensor.from_array("t", array).numpy(), array, strict=True)


def test_an_unsupported_dtype_is_named():
    with pytest.raises(TypeError, match=r"gain.*complex64"):
        Tensor.from_array("gain", np.zeros(2, np.complex64))


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_mosaic_indexes_like_the_whole(axis):
    parts = [Tensor.from_array("t", part) for part in np.split(VALUES, [1, 2], axis)]
    whole = joined("t", parts, axis)
    for rows in [0, -1, slice(None), slice(1, 3), slice(0, 2), slice(2, 2)]:
        assert np.array_equal(whole[rows].numpy(), VALUES[rows])


@pytest.mark.parametrize("corners", [[(0,)], [(0,), (1,)], [(0,), (3,)], [(0,), (1,), (2,)]])
def test_pieces_must_cover_a_tensor_exactly_once(corners):
    pieces = dict.fromkeys(corners, Tensor.from_array("t", np.ones(2, np.float32)))
    with pytest.raises(ModelFileError, match="pieces of tensor t"):
        tiled("t", "F32", (4,), pieces)


@pytest.mark.filterwarnings("error")
def test_damaged_values_are_passed_on_without_a_warning():
    signalling = np.array([0x7F800001], np.uint32).view(np.float32)
    infinite_scale = np.frombuffer(b"\0\x7c" + bytes(32), np.uint8)
    for tensor in (
        Tensor("computed", "F32", (1,), lambda: signalling + 1),
        Tensor("quantized", "Q8_0", (32,), lambda: infinite_scale),
        Tensor.from_array("wide", [1e300]),
    ):
        assert not np.isfinite(tensor.floats()).any()
