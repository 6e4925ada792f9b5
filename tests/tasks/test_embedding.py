import json

import numpy as np
import pytest
from support.models import tiny_model

import pyengine

TEXTS = ["A short one.", "A longer text, which takes more than one step to read. " * 6, "x"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pyengine.load(tiny_model("llama", tmp_path_factory.mktemp("model")), threads=1) as model:
        yield model


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_a_batch_gives_the_unit_vectors_that_each_text_gives_alone(model, pooling):
    vectors = model.embed(TEXTS, pooling=pooling)
    assert vectors.dtype == np.float32 and vectors.shape == (3, model.info.width)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-6)
    assert np.array_equal(vectors, [model.embed(text, pooling=pooling) for text in TEXTS])
    assert np.array_equal(vectors, model.embed(list(map(model.tokenize, TEXTS)), pooling=pooling))


def test_the_declared_pooling_is_the_default(model, tmp_path):
    (tiny_model("llama", tmp_path) / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_lasttoken": True}))
    last, mean = (model.embed(TEXTS, pooling=pooling) for pooling in ("last", "mean"))
    assert not np.allclose(last, mean) and np.array_equal(model.embed(TEXTS), mean)
    with pyengine.load(tmp_path, threads=1) as declaring:
        assert np.array_equal(declaring.embed(TEXTS), last)
        assert np.array_equal(declaring.embed(TEXTS, pooling="mean"), mean)


def test_nothing_is_cut_or_made_up(model):
    assert model.embed([]).shape == (0, model.info.width)
    with pytest.raises(pyengine.ContextOverflowError):
        model.embed(["fine", "x" * 2000])
    with pytest.raises(ValueError, match="Item 1 of the batch: The input is empty"):
        model.embed(["fine", []])
    with pytest.raises(ValueError, match="pooling"):
        model.embed(TEXTS, pooling="max")


def test_dimensions_cuts_each_vector_and_gives_it_length_1_again(model):
    cut = model.embed(TEXTS)[:, :5]
    expected = cut / np.linalg.norm(cut, axis=1, keepdims=True)
    assert model.embed(TEXTS, dimensions=5) == pytest.approx(expected, abs=1e-6)
    assert model.embed(TEXTS[0], dimensions=5).shape == (5,)
    for impossible in (0, model.info.width + 1):
        with pytest.raises(ValueError, match=f"dimensions must be from 1 to {model.info.width}"):
            model.embed(TEXTS, dimensions=impossible)
