import json
import math
import tracemalloc

import numpy as np
import pytest
from support import real
from support.models import tiny_model

import pyengine
from pyengine.tasks import scoring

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


def test_a_score_is_the_softmax_of_the_logits(model):
    ids = model.tokenize(TEXT * 3)
    expected = log_softmax(model.logits(ids))[np.arange(len(ids) - 1), ids[1:]]
    score = model.score(TEXT * 3)
    assert score.tokens == ids[1:] and score.kl is None
    assert score.logprobs == pytest.approx(expected, abs=1e-5)
    assert score.perplexity == pytest.approx(math.exp(-expected.mean()), rel=1e-5)
    assert model.score(np.array(ids)) == score


def test_alternatives_are_the_likeliest_tokens_of_each_position(model):
    ids = model.tokenize(TEXT)
    rows = log_softmax(model.logits(ids))[:-1]
    score = model.score(ids, alternatives=3)
    assert [(e.token, e.logprob) for e in score.entries] == list(
        zip(ids[1:], score.logprobs, strict=True)
    )
    for entry, row in zip(score.entries, rows, strict=True):
        best = np.argsort(-row)[:3]
        assert [each.token for each in entry.top] == best.tolist()
        assert [each.logprob for each in entry.top] == pytest.approx(row[best], abs=1e-5)
    assert model.score(ids).entries is None


def test_context_conditions_the_text_and_is_not_scored(model):
    whole, part = model.score("One, two"), model.score(" two", context="One,")
    assert model.detokenize(part.tokens) == " two"
    assert part.logprobs == whole.logprobs[-len(part.tokens) :]
    assert model.score(" two", context=model.tokenize("One,")) == part
    assert model.detokenize(model.score("he", context="in t").tokens) == " the"


def test_control_tokens_are_scored_as_text(model):
    assert model.detokenize(model.score("<|im_end|>", context="!").tokens) == "<|im_end|>"


@pytest.mark.parametrize("rows_held", [7, 1000])
def test_kl_against_another_model(model, tmp_path, monkeypatch, rows_held):
    monkeypatch.setattr(scoring, "_REFERENCE_BYTES", rows_held * 4 * model.info.vocabulary_size)
    ids = model.tokenize(TEXT * 2)
    with pyengine.load(tiny_model("llama", tmp_path, seed=1), threads=1) as other:
        mine, theirs = (log_softmax(each.logits(ids))[4:-1] for each in (model, other))
        score = model.score(ids[5:], context=ids[:5], against=other)
    assert score.kl == pytest.approx((np.exp(theirs) * (theirs - mine)).sum(1).mean(), rel=1e-4)
    assert score.logprobs == model.score(ids[5:], context=ids[:5]).logprobs
    assert model.score(ids, against=model).kl == 0


@pytest.mark.parametrize(
    ("text", "error", "named"),
    [
        ("", ValueError, "nothing to score"),
        ([5], ValueError, "nothing to score"),
        ([5, -1], ValueError, "-1"),
        ([2**40, 5], ValueError, str(2**40)),
        (b"bytes", TypeError, "bytes"),
        ([5] * 2000, pyengine.ContextOverflowError, "1024|1,024"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_what_cannot_be_scored(model, text, error, named):
    with pytest.raises(error, match=named):
        model.score(text)


def test_the_last_token_is_checked_against_the_models_rows(tmp_path):
    path = tiny_model("llama", tmp_path) / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    tokenizer["added_tokens"].append(tokenizer["added_tokens"][0] | {"id": 288, "content": "<i>"})
    path.write_text(json.dumps(tokenizer))
    with pyengine.load(tmp_path, threads=1) as model, pytest.raises(ValueError, match="id 288"):
        model.score([5, 288])


def test_scoring_a_long_text_holds_few_logits(tmp_path):
    folder = tiny_model("llama", tmp_path, vocab_size=16384, max_position_embeddings=4096)
    ids = np.random.default_rng(0).integers(288, size=4096).tolist()
    with pyengine.load(folder, threads=1) as model:
        tracemalloc.start()
        score = model.score(ids)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert len(score.logprobs) == 4095 and peak < 4096 * 16384 * 4 / 20


@pytest.mark.oracle
@pytest.mark.parametrize("name", ["smollm2-135m", "gpt2"])
def test_scores_and_embeddings_match_transformers(name):
    import torch
    import transformers

    folder = real.hub_folder(name)
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXT, return_tensors="pt").input_ids
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        for matrix in (weight for weight in reference.parameters() if weight.ndim == 2):
            matrix.copy_(matrix.half())
        output = reference(ids, labels=ids, output_hidden_states=True)
    logprobs = log_softmax(output.logits[0, :-1])[np.arange(ids.shape[1] - 1), ids[0, 1:]]
    hidden = output.hidden_states[-1][0].numpy()
    with pyengine.load(real.gguf_file(name, "F16")) as model:
        score = model.score(TEXT)
        assert score.logprobs == pytest.approx(logprobs, abs=0.03)
        assert score.perplexity == pytest.approx(math.exp(output.loss), rel=2e-3)
        for pooling, vector in ("mean", hidden.mean(0)), ("last", hidden[-1]):
            error = model.embed(TEXT, pooling=pooling) - vector / np.linalg.norm(vector)
            assert np.linalg.norm(error) < 5e-3
