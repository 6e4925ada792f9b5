"""Each limit in docs/limits.md is the one in force."""

import json
import re
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support.containers import gguf_bytes, pickled, torch_bytes, write_tar, written, zip_bytes
from support.models import tiny_model
from support.vocabularies import CHATML, byte_level_metadata, tokenizer_of

import pyengine
from pyengine.architectures import describe
from pyengine.checkpoints import (
    ggml_reader,
    pickles,
    torch_reader,
)
from pyengine.text import ChatTemplate

PAGE = (Path(__file__).parents[1] / "docs/limits.md").read_text("utf-8")
ONE = np.ones(1, "f4")


def stated(words):
    """The numbers in the cell that follows the one with these words."""
    [cell] = re.findall(rf"{re.escape(words)}[^|\n]*\|([^|\n]*)", PAGE)
    units = {"": 1, " KiB": 2**10, " MiB": 2**20}
    found = re.findall(r"(\d[\d,]*)( [KM]iB)?", cell)
    return [int(digits.replace(",", "")) * units[unit] for digits, unit in found]


def ggml_bytes(tokens=0, name=b"t", tensors=1):
    header = b"fmgg" + struct.pack("<8I", 1, tokens, 1, 1, 1, 1, 1, 0)
    return header + (struct.pack("<4I", 1, len(name), 0, 1) + name + ONE.tobytes()) * tensors


def gguf_value(kind, value):
    return gguf_bytes([("k", kind, value)])


def nested(depth):
    return gguf_value(9, struct.pack("<IQ", 9, 1) * (depth - 1) + struct.pack("<IQ", 0, 0))


def long_integer(size):
    return zip_bytes({"m/data.pkl": pickled(2 ** (8 * size - 2))})


# A header alone claims most of these sizes. At the limit it is then found cut short, or it opens.
FILES = [
    ("Keys; tensors", lambda n: gguf_bytes(counts=(0, n))[:24], "claims .* keys"),
    ("Keys; tensors", lambda n: gguf_bytes(counts=(n, 0))[:24], "claims .* tensors"),
    ("Items in all", lambda n: gguf_value(9, struct.pack("<IQ", 0, n)), "claims .* items"),
    ("A string, or", lambda n: gguf_value(8, struct.pack("<Q", n)), "claims .* text"),
    ("Dimensions of", lambda n: gguf_bytes([], [("t", (1,) * n, 0, 0)]), "dimensions"),
    ("nesting of arrays", nested, "nests"),
    ("Tokens of the", ggml_bytes, "claims .* tokens"),
    ("A tensor's name", lambda n: ggml_bytes(name=b"t" * n), "no tensor at"),
    ("The JSON header", lambda n: struct.pack("<Q", n) + b"{}", "claims .* bytes"),
    ("An integer in a pickle", long_integer, "LONG4"),
]


@pytest.mark.parametrize(("row", "content", "problem"), FILES, ids=[case[2] for case in FILES])
def test_a_file_is_refused_from_just_past_a_limit(tmp_path, row, content, problem):
    def attempt(size):
        return pyengine.open_checkpoint(written(tmp_path / "m", content(size)))

    assert_refused_past(stated(row)[0], attempt, problem)


def assert_refused_past(limit, attempt, problem):
    with pytest.raises(pyengine.Error, match=problem):
        attempt(limit + 1)
    try:
        attempt(limit)
    except pyengine.Error as error:
        assert not re.search(problem, str(error))


@pytest.mark.parametrize(
    ("row", "family", "key"),
    [
        ("Layers", "llama", "num_hidden_layers"),
        ("Attention heads", "llama", "num_attention_heads"),
        ("size of a head", "llama", "head_dim"),
        ("experts", "qwen3moe", "num_experts"),
        ("Width of a layer", "llama", "hidden_size"),
        ("Width of a layer", "llama", "intermediate_size"),
        ("Taps of", "lfm2", "conv_L_cache"),
        ("The context that", "llama", "max_position_embeddings"),
    ],
)
def test_a_model_is_refused_from_just_past_a_limit(tmp_path, row, family, key):
    checkpoint, [limit] = pyengine.open_checkpoint(tiny_model(family, tmp_path)), stated(row)

    def attempt(size):
        return describe(replace(checkpoint, metadata=checkpoint.metadata | {key: size}))

    assert_refused_past(limit, attempt, f"from 1 to {limit}")


def test_threads(tmp_path):
    folder, [limit] = tiny_model("llama", tmp_path), stated("`threads`")
    pyengine.inspect(folder, threads=limit)
    with pytest.raises(ValueError, match=f"threads must be from 1 to {limit}"):
        pyengine.inspect(folder, threads=limit + 1)


def test_a_conversation_counts_with_its_template_arguments():
    template = ChatTemplate(tokenizer_of(byte_level_metadata()), CHATML)
    [limit] = stated("A conversation")
    half = "a" * (limit // 2)
    with pytest.raises(pyengine.ContextOverflowError, match=f"longer than {limit}"):
        template.render(half, template_args={"rest": half})


def test_token_ids(tmp_path):
    path, [limit] = tiny_model("llama", tmp_path) / "tokenizer.json", stated("Token ids")
    description = json.loads(path.read_bytes())
    description["model"]["vocab"]["last"] = limit
    path.write_text(json.dumps(description))
    with pytest.raises(pyengine.ModelFileError, match=f"0 to {limit - 1}"):
        pyengine.load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("row", "config", "problem"),
    [
        ("An integer in the YAML", lambda n: b"x: " + b"1" * n, "an integer of more"),
        ("Nesting of the YAML", lambda n: b"[" * n + b"]" * n, "nests"),
        ("`model_config.yaml`", lambda n: b"]" * n, "too many for a configuration"),
    ],
)
def test_yaml(tmp_path, row, config, problem):
    def attempt(size):
        path = write_tar(tmp_path / "m", {"model_config.yaml": config(size)})
        return pyengine.open_checkpoint(path)

    assert_refused_past(stated(row)[0], attempt, problem)


@pytest.mark.parametrize(
    ("module", "limit", "content", "problem"),
    [
        (ggml_reader, "MOST_TENSORS", ggml_bytes(tensors=3), "more than 2 tensors"),
        (torch_reader, "MOST_TENSORS", torch_bytes([ONE] * 3), "more than 2 tensors"),
        (torch_reader, "MOST_NAME_BYTES", torch_bytes({"t": ONE}), "holds too much"),
        (pickles, "MOST_OPERATIONS", torch_bytes({"t": ONE}), "more than 2 operations"),
    ],
    ids=["ggml tensors", "pickled tensors", "names", "operations"],
)
def test_limits_that_are_slow_to_reach(tmp_path, monkeypatch, module, limit, content, problem):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(pyengine.ModelFileError, match=problem):
        pyengine.open_checkpoint(written(tmp_path / "m", content))
