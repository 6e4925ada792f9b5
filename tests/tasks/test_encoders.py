"""Embedding and reranking with encoders. tests/architectures checks their numbers."""

import json
import logging
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.encoders import CONTEXT, WIDTH, write_encoder, write_json, write_modules
from support.models import tiny_model

import pyengine
from pyengine import ContextOverflowError, ModelFileError, UnsupportedModelError
from pyengine.cli import main

TEXTS = ["", "x", "Reading the second line.", *("a b " * count for count in range(1, 79, 4))]
LONG = "a b " * CONTEXT


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    prompts = {"prompts": {"query": "q: ", "document": "d: "}}
    return write_modules(
        write_encoder(tmp_path_factory.mktemp("bert")), "mean_tokens", prompts=prompts
    )


@pytest.fixture(scope="module")
def embedder(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    folder = write_encoder(tmp_path_factory.mktemp("reranker"), "bert-reranker")
    with pyengine.load(folder, threads=1) as model:
        yield model


@pytest.mark.parametrize("quantize", [None, "Q8_0"])
@pytest.mark.parametrize("pooling", ["mean", "cls", "last"])
def test_a_vector_has_the_same_bits_in_any_company(folder, quantize, pooling):
    with pyengine.load(folder, threads=1, quantize=quantize) as model:
        alone = np.array([model.embed(text, pooling=pooling) for text in TEXTS])
    with (
        pyengine.load(folder, threads=2, quantize=quantize) as model,
        ThreadPoolExecutor(2) as pool,
    ):
        forward, backward = pool.map(
            lambda each: model.embed(each, pooling=pooling), [TEXTS, TEXTS[::-1]]
        )
    assert np.array_equal(forward, alone) and np.array_equal(backward[::-1], alone)


def test_scores_come_in_the_order_given(reranker):
    scores = reranker.rerank("q", TEXTS[:-1])
    assert scores.dtype == np.float32 and len(set(scores)) == len(TEXTS) - 1
    assert np.array_equal(scores, [reranker.rerank("q", [text])[0] for text in TEXTS[:-1]])
    assert np.array_equal(scores, reranker.rerank_job("q", iter(TEXTS[:-1])).result())
    assert reranker.rerank("q", []).shape == (0,)


def test_a_long_text_is_an_error_unless_it_is_to_be_cut(embedder, reranker):
    with pytest.raises(ContextOverflowError, match=r"Item 1 .* truncate=True"):
        embedder.embed(["fine", LONG])
    with pytest.raises(ContextOverflowError, match=r"with its document.*truncate=True"):
        reranker.rerank("q", [LONG])
    full = embedder.embed(LONG[: 2 * (CONTEXT - 2)])
    cut = embedder.embed([LONG, LONG * 2000, embedder.tokenize(LONG)], truncate=True)
    assert np.array_equal(cut, [full] * 3)
    assert len(set(reranker.rerank("q", [LONG, LONG * 2000], truncate=True))) == 1


def test_the_length_that_a_model_was_tuned_for_is_its_default(tmp_path):
    write_json(write_encoder(tmp_path) / "sentence_bert_config.json", {"max_seq_length": 20})
    for source in tmp_path, pyengine.convert(tmp_path, tmp_path / "out" / "model.gguf"):
        info = pyengine.inspect(source)
        assert (info.context_length, info.max_context_length) == (20, CONTEXT)
    with pyengine.load(tmp_path, context_length=CONTEXT, memory_limit="200MB") as model:
        assert model.embed(TEXTS).shape == (len(TEXTS), WIDTH)


def test_prompts(embedder, tmp_path):
    assert np.array_equal(embedder.embed("x", prompt_name="query"), embedder.embed("q: x"))
    with pytest.raises(ValueError, match=r"no prompt named 'passage'\. It has 'query', 'document'"):
        embedder.embed("x", prompt_name="passage")
    with pytest.raises(ValueError, match="Token ids"):
        embedder.embed([[2, 3]], prompt_name="query")
    prompts = {"prompts": {"document": "d: "}, "default_prompt_name": "document"}
    with pyengine.load(
        write_modules(write_encoder(tmp_path), "mean_tokens", prompts=prompts)
    ) as model:
        assert np.array_equal(model.embed("x"), embedder.embed("d: x"))


def test_a_typed_control_token_stays_text(embedder):
    assert np.array_equal(embedder.embed("a [SEP] b"), embedder.embed("a [ sep ] b"))
    assert embedder.detokenize(embedder.tokenize("Reading the LINE")) == "reading the line"


def test_dense_layers_set_the_width(tmp_path):
    with pyengine.load(write_modules(write_encoder(tmp_path), "cls_token", (80, "Tanh"))) as model:
        assert model.embed(["x"]).shape == (1, 80)
        assert model.embed(["x"], dimensions=70).shape == (1, 70)
    (tmp_path / "2_Dense/model.safetensors").unlink()
    with pytest.raises(ModelFileError, match="lacks the weights of 2_Dense"):
        pyengine.load(tmp_path)


def test_a_module_that_is_not_built_is_refused(tmp_path):
    modules = [{"path": "1_SpladePooling", "type": "sentence_transformers.SpladePooling"}]
    write_json(write_encoder(tmp_path) / "modules.json", modules)
    with pytest.raises(UnsupportedModelError, match="SpladePooling"):
        pyengine.load(tmp_path)


def test_a_model_says_what_it_is_for(embedder, reranker, tmp_path, caplog):
    assert (embedder.info.kind, reranker.info.kind) == ("embedder", "reranker")
    for call in embedder.chat, embedder.generate, embedder.score:
        with pytest.raises(UnsupportedModelError, match=r"is an embedder.*`embed`"):
            call("Hello")
    for call in reranker.chat, reranker.embed:
        with pytest.raises(UnsupportedModelError, match=r"is a reranker.*`rerank`"):
            call("Hello")
    with pytest.raises(UnsupportedModelError, match="no reranker"):
        embedder.rerank("q", ["d"])
    with pytest.raises(ValueError, match="no instruction"):
        reranker.rerank("q", ["d"], instruction="Judge.")
    with pytest.raises(TypeError, match="list"):
        reranker.rerank("q", "one document")
    with pyengine.load(tiny_model("llama", tmp_path)) as model, caplog.at_level(logging.WARNING):
        assert model.info.kind == "chat"
        model.embed("a")
        model.embed("b")
        embedder.embed("c")
    assert caplog.text.count("no embedder") == 1


def test_only_the_vectors_outlast_their_texts(embedder):
    digits = embedder.embed(list("0123456789"))

    def peak(count):
        tracemalloc.start()
        vectors = embedder.embed(f"{number % 10}" for number in range(count))
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert np.array_equal(vectors, np.tile(digits, (count // 10, 1)))
        return most

    assert peak(3000) - peak(1000) < 2000 * (digits[0].nbytes + 200)


def test_the_command_gives_a_vector_for_each_line(folder, embedder, tmp_path, capsys):
    lines = tmp_path / "lines.txt"
    lines.write_bytes("\ufefffirst\r\n\ncafé\u2028one line\nno line end".encode())
    texts = ["first", "", "café\u2028one line", "no line end"]
    expected = embedder.embed(texts, prompt_name="query", dimensions=8)
    command = [
        "embed",
        str(lines),
        "-m",
        str(folder),
        "--prompt-name",
        "query",
        "--dimensions",
        "8",
    ]
    assert main(command) == 0
    printed = list(map(json.loads, capsys.readouterr().out.splitlines()))
    np.testing.assert_allclose(printed, expected, atol=1e-9)
    assert main([*command, "-o", str(tmp_path / "vectors.npy")]) == 0
    assert np.array_equal(np.load(tmp_path / "vectors.npy"), expected)


@pytest.mark.parametrize(("line", "said"), [(LONG.encode(), "--truncate"), (b"caf\xe9", "utf-8")])
def test_the_command_names_a_bad_line_and_leaves_no_file(folder, tmp_path, capsys, line, said):
    lines = tmp_path / "lines.txt"
    lines.write_bytes(b"a\nb\n" + line + b"\nc\n")
    assert main(["embed", str(lines), "-m", str(folder), "-o", str(tmp_path / "out.npy")]) == 1
    error = capsys.readouterr().err
    assert "line 3: " in error and said in error
    assert list(tmp_path.iterdir()) == [lines]
