import math

import numpy as np
import pytest
from support.models import tiny_model

import pyengine
from pyengine.sampling.logprobs import log_total
from pyengine.tasks import label_tree
from pyengine.tasks.classification import MOST_EXAMPLES, REFERENCE_TEXTS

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


def test_a_label_counts_in_both_cases_and_its_bias_is_divided_out(model):
    labels = ["ham", "spam", "spam call"]
    examples = [{"role": "system", "content": "Which?"}]
    for label in labels:
        examples.append({"role": "user", "content": f"Text: {label}"})
        examples.append({"role": "assistant", "content": f"Label: {label}"})

    def logprobs(text):
        prompt = model.render([*examples, {"role": "user", "content": f"Text: {text}\nWhich?"}])
        prompt += model.tokenize("Label:", add_special=False)

        def chance(label, shared=""):
            """As far as the first token after what it shares with another label."""
            total = 0
            for case in str.lower, str.capitalize:
                score = model.score(f" {case(label)}", context=prompt)
                length = next(
                    n
                    for n in range(1, len(score.tokens) + 1)
                    if len(model.detokenize(score.tokens[:n]).strip()) > len(shared)
                )
                total += math.exp(sum(score.logprobs[:length]))
            return total

        spam_call = chance("spam call", shared="spam")
        return np.log([chance("ham"), chance("spam", shared="spa") - spam_call, spam_call])

    plain = logprobs("Win now")
    bias = np.mean([logprobs(text) for text in [*REFERENCE_TEXTS, *labels]], axis=0)
    for calibrate, scores in (False, plain), (True, plain - bias):
        found = model.classify("Win now", labels, instruction="Which?", calibrate=calibrate)
        assert np.log(list(found.values())) == pytest.approx(log_softmax(scores), abs=1e-3)


@pytest.mark.parametrize("count", [3, MOST_EXAMPLES + 1])
@pytest.mark.parametrize("calibrate", [True, False])
def test_the_order_of_the_labels_changes_nothing(model, count, calibrate):
    labels = [f"k{number}" for number in range(count)]
    forwards = model.classify("Hi", labels, calibrate=calibrate)
    backwards = model.classify("Hi", labels[::-1], calibrate=calibrate)
    assert forwards == backwards
    assert list(forwards) == labels and list(backwards) == labels[::-1]


def test_the_bias_is_measured_once_and_only_rows_that_decide_are_computed(model, monkeypatch):
    labels = ["left of the harbour", "right of the harbour"]
    first = model.classify("Hi", labels)
    rows = []
    monkeypatch.setattr(label_tree, "log_total", lambda row: rows.append(1) or log_total(row))
    assert model.classify("Hi", labels) == first
    assert len(rows) <= 2  # after the prompt, and after a space that is a token of its own
    assert model.classify("Hi", labels, instruction="Where?") != first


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
