import struct

import gguf
import numpy as np
import pytest
from support.containers import read_hub, write_gpt2_ggml, write_llama_ggml, written
from support.models import tiny_model
from support.real import shared

from pyengine.checkpoints import as_language_model, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError

FORMATS = [("ggml", 0), ("ggmf", 1), ("ggjt", 1), ("ggjt", 2), ("ggjt", 3)]
TYPES = ["F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny_model("llama", tmp_path_factory.mktemp("llama"), head_dim=None)


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    return tiny_model("gpt2", tmp_path_factory.mktemp("gpt2"))


def blocks(values, dtype):
    return gguf.quants.quantize(values, gguf.GGMLQuantizationType[dtype]).tobytes()


@pytest.mark.parametrize(("magic", "version"), FORMATS)
@pytest.mark.parametrize("dtype", TYPES)
def test_every_layout_of_blocks_becomes_that_of_gguf(llama, tmp_path, magic, version, dtype):
    path = write_llama_ggml(tmp_path / "m", llama, magic, version, dtype)
    tensor = as_language_model(open_checkpoint(path)).tensors["blk.1.ffn_down.weight"]
    expected = read_hub(llama)[1]["model.layers.1.mlp.down_proj.weight"]
    assert tensor.data.tobytes() == blocks(expected, dtype)
    assert tensor.mapped == (version == 3 or dtype == "F16" or (version, dtype[1]) == (2, "5"))


@pytest.mark.parametrize("version", [1, 2, 3])
def test_gpt2_states_its_layout_in_the_file_type(gpt2, tmp_path, version):
    path = write_gpt2_ggml(tmp_path / "m", gpt2, version, "Q4_0")
    tensor = as_language_model(open_checkpoint(path)).tensors["token_embd.weight"]
    assert tensor.data.tobytes() == blocks(read_hub(gpt2)[1]["wte.weight"], "Q4_0")


@pytest.mark.parametrize(
    ("changes", "guesses"),
    [
        ({"num_key_value_heads": 4}, (2048, 5e-6, 1e4)),
        ({"num_key_value_heads": 2}, (4096, 1e-5, 1e4)),
        ({"num_key_value_heads": 4, "vocab_size": 32016}, (16384, 1e-5, 1e6)),
    ],
)
def test_what_the_file_cannot_say_is_marked_as_assumed(tmp_path, changes, guesses):
    folder = tiny_model("llama", tmp_path, head_dim=None, **changes)
    model = as_language_model(open_checkpoint(write_llama_ggml(tmp_path / "m", folder)))
    keys = ["context_length", "attention.layer_norm_rms_epsilon", "rope.freq_base"]
    expected = {f"llama.{key}": guess for key, guess in zip(keys, guesses, strict=True)}
    assert {key: model.metadata[key] for key in model.assumed} == expected
    assert model.metadata["llama.attention.head_count_kv"] == changes["num_key_value_heads"]
    assert model.metadata["llama.feed_forward_length"] == 96


def test_a_real_vocabulary_equals_its_gguf_successor():
    legacy = as_language_model(open_checkpoint(shared("tokenizer-vectors/ggml-vocab.bin")))
    current = open_checkpoint(shared("tokenizer-vectors/ggml-vocab-llama-spm.gguf"))
    for key in "tokens", "token_type", "scores", "bos_token_id", "eos_token_id":
        assert legacy.metadata[f"tokenizer.ggml.{key}"] == current.metadata[f"tokenizer.ggml.{key}"]


def test_a_cut_or_unfilled_file_is_refused(llama, tmp_path):
    content = write_llama_ggml(tmp_path / "m", llama).read_bytes()
    for size in 6, 20, 500, 5000, len(content) - 1:
        with pytest.raises(ModelFileError, match=f"incomplete: it has {size:,} bytes"):
            open_checkpoint(written(tmp_path / "cut", content[:size]))
    for zeros, problem in (256, "only zeros from tensor"), (50_000, "not downloaded to its end"):
        with pytest.raises(ModelFileError, match=problem):
            open_checkpoint(written(tmp_path / "cut", content[:-zeros] + bytes(zeros)))


def test_retired_types_and_unknown_versions_are_named(tmp_path):
    header = b"tjgg" + struct.pack("<8I", 1, 0, 64, 1, 1, 1, 64, 5)
    with pytest.raises(UnsupportedModelError, match=r"Q4_2 \(t\)"):
        open_checkpoint(written(tmp_path / "m", header + struct.pack("<4I", 1, 1, 4, 32) + b"t"))
    with pytest.raises(UnsupportedModelError, match="ggjt version 4"):
        open_checkpoint(written(tmp_path / "m", b"tjgg\4" + header[5:]))


def test_a_slice_of_a_multi_part_model_is_refused(llama, tmp_path):
    content = bytearray(write_llama_ggml(tmp_path / "m", llama, "ggmf", 1).read_bytes())
    content[12:16] = np.uint32(128).tobytes()  # twice the width of its tensors
    with pytest.raises(ModelFileError, match="one slice"):
        as_language_model(open_checkpoint(written(tmp_path / "m", content)))
