import gguf
import numpy as np
import pytest

from pyengine.architectures.tensors import Order, reordered
from pyengine.checkpoints import Tensor


@pytest.mark.parametrize(
    ("order", "dtype"),
    [
        (Order(np.array([2, 0, 1])), "Q8_0"),
        (Order(np.roll(np.arange(96), 32), axis=1), "Q8_0"),
        (Order(np.roll(np.arange(96), 16), axis=1), "F32"),
    ],
)
def test_reordering_keeps_the_type_unless_blocks_would_break(order, dtype):
    values = np.random.default_rng(0).standard_normal((3, 96), np.float32)
    blocks = gguf.quants.quantize(values, gguf.GGMLQuantizationType.Q8_0)
    tensor = Tensor("matrix", "Q8_0", values.shape, lambda: blocks)
    result = reordered(tensor, order)
    assert result.dtype == dtype
    assert np.array_equal(result.floats(), tensor.floats().take(*order))
    assert np.array_equal(reordered(result, order.inverse()).floats(), tensor.floats())
