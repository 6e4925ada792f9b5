"""An encoder's step: whole sequences side by side, with no state."""

import numpy as np
import pytest
from support.native import float_matrix, given

from pyengine import ModelFileError
from pyengine.native import Executor, Plan, Segment, ops

HEAD = 32
LENGTHS = [1, 70, 300, 5]


def self_attention(x, window=None):
    return ops.attend(x, ops.write_kv(x, x, HEAD, window=window, bidirectional=True), 0.2)


def in_numpy(x, window):
    distances = np.abs(np.subtract.outer(range(len(x)), range(len(x))))
    weights = np.where(distances < (window or len(x)), np.exp(0.2 * x @ x.T), 0)
    return weights / weights.sum(axis=1, keepdims=True) @ x


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("threads", [1, 2])
def test_packed_sequences_each_see_all_of_themselves(window, threads):
    x = given(HEAD)
    plan = Plan([self_attention(self_attention(x, window), window)], inputs=[x], rows=400)
    assert not plan.layout.block_bytes
    executor = Executor(plan, threads)
    texts = [np.random.default_rng(n).normal(size=(n, HEAD)).astype(np.float32) for n in LENGTHS]

    def step(texts, wanted=None):
        segments = [Segment([0] * len(each), 0, wanted or len(each)) for each in texts]
        return executor.step(segments, [np.concatenate(texts)])[0].copy()

    expected = [in_numpy(in_numpy(each, window), window) for each in texts]
    np.testing.assert_allclose(step(texts), np.concatenate(expected), atol=0.01)
    alone = [step([each]) for each in texts]
    assert np.array_equal(step(texts), np.concatenate(alone))
    assert np.array_equal(step(texts, wanted=1), [rows[0] for rows in alone])


def test_token_types_pick_rows_and_are_checked():
    table = np.arange(32).reshape(2, 16)
    executor = Executor(Plan([ops.embed(float_matrix(table), by="type")]), 1)
    [rows] = executor.step([Segment([7, 7, 7], 0, 3, token_types=[0, 1, 1]), Segment([7], 0, 1)])
    assert np.array_equal(rows, table[[0, 1, 1, 0]])
    with pytest.raises(ValueError, match="no token type 2"):
        executor.step([Segment([7], 0, 1, token_types=[2])])


def test_keys_that_a_later_layer_overwrote_cannot_be_read():
    x = given(HEAD)
    first = ops.write_kv(x, x, HEAD, bidirectional=True)
    later = self_attention(ops.attend(x, first, 1.0))
    with pytest.raises(ModelFileError, match="overwritten"):
        Plan([ops.attend(later, first, 1.0)], inputs=[x])
