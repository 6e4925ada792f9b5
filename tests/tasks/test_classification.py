import math

import numpy as np
import pytest
from support.models import tiny_model

import pyengine

TEXT = "The ferry leaves at noon, and the harbour is quiet until it returns in the evening. "


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


@pytest.fixture(scope="module", params=["llama", "lfm2"])
def folder(request, tmp_path_factory):
    return tiny_model(request.param, tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def model(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


def test_a_label_counts_whole_and_in_both_cases_and_its_bias_is_divided_out(model):
    labels = ["spam", "spam call", "ham"]

    def chances(text):
        question = f"Which? The labels are: spam, spam call, ham.\n\nText: {text}\n\n"
        question += "Which label fits the text best? Answer with the label only."
        prompt = model.render(question) + model.tokenize("Label:", add_special=False)

        def chance(label):
            scores = (model.score(f" {s}", context=prompt) for s in (label, label.capitalize()))
            return sum(math.exp(sum(score.logprobs)) for score in scores)

        return np.array([chance("spam") - chance("spam c"), chance("spam call"), chance("ham")])

    plain = chances("Win now")
    for calibrate, expected in (False, plain), (True, plain / chances("N/A")):
        found = model.classify("Win now", labels, instruction="Which?", calibrate=calibrate)
        assert list(found) == labels
        assert list(found.values()) == pytest.approx(expected / expected.sum(), rel=1e-4)


def test_many_texts_get_what_each_gets_alone(model):
    texts, labels = ["one", "", TEXT], ["up", "down"]
    results = model.classify(texts, labels)
    assert results == [model.classify(text, labels) for text in texts]
    assert results[0] != results[2] and model.classify([], labels) == []


@pytest.mark.parametrize(
    "labels", [[], ["a"], ["a", "a"], ["a", " "], "ab", [1, 2], {"a": "", "b": ""}]
)
def test_bad_labels(model, labels):
    with pytest.raises((TypeError, ValueError), match="labels"):
        model.classify("text", labels)
