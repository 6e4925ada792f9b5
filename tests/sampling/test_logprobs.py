import numpy as np
import pytest

from pyengine import ModelFileError
from pyengine.sampling.logprobs import likeliest


@pytest.mark.parametrize("count", [1, 256, 257, 1999, 2000, 5000])
def test_tokens_rank_by_their_logits_and_then_their_ids(count):
    logits = np.random.default_rng(0).normal(0, 3, 2000).round(1).astype(np.float32)
    logits[:6] = 0.0, -0.0, -np.inf, 0.0, -np.inf, 1e-42
    assert likeliest(logits, count).tolist() == np.argsort(-logits, kind="stable")[:count].tolist()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_long_ranking_refuses_logits_that_are_not_finite(bad):
    logits = np.zeros(2000, np.float32)
    logits[1500] = bad
    with pytest.raises(ModelFileError, match="not finite"):
        likeliest(logits, 1000)
