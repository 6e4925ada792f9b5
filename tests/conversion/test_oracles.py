"""What convert writes, in the hands of llama.cpp and transformers."""

import gguf
import numpy as np
import pytest
from support import real
from support.containers import torch_bytes, write_gpt2_ggml, write_llama_ggml
from support.megatron import megatron_model, write_nemo
from support.models import FAMILIES, tiny_model
from support.variants import LLAMA3, TOKENS, llama_cpp_logits, torch_logits, transformers_model

import pyengine
from pyengine.conversion import QUANTIZE_TYPES

pytestmark = pytest.mark.oracle

WIDE = {"hidden_size": 256, "intermediate_size": 256}
TEXT = "Don't panic:  naïve café, 12345 🙂\n\n\t中文 <b>"


def transformers_logits(folder):
    return torch_logits(transformers_model(folder))


def llama_cpp_quantize(source, out, quantize):
    import llama_cpp

    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = gguf.LlamaFileType[f"MOSTLY_{quantize}"], 1
    assert llama_cpp.llama_model_quantize(bytes(source), bytes(out), options) == 0
    return out


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def types_in(path):
    return {name: tensor.tensor_type.name for name, tensor in tensors_in(path).items()}


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_keeps_its_logits_in_both_formats(family, tmp_path):
    folder = tiny_model(family, tmp_path / "source")
    expected = transformers_logits(folder)
    path = pyengine.convert(folder, tmp_path / "a.gguf")
    assert relative_error(llama_cpp_logits(path), expected) < 5e-3  # it caches keys as F16
    back = pyengine.convert(path, tmp_path / "back" / "model.safetensors")
    assert relative_error(transformers_logits(back.parent), expected) < 1e-4


@pytest.mark.parametrize("kind", ["linear", "llama3", "proportional"])
def test_a_phi3_states_any_rope_scaling_as_transformers_takes_it(kind, tmp_path):
    scaling = (LLAMA3 if kind == "llama3" else {}) | {"rope_type": kind, "factor": 4.0}
    folder = tiny_model("phi3", tmp_path / "source", rope_scaling=scaling)
    back = pyengine.convert(folder, tmp_path / "back" / "model.safetensors")
    with pyengine.load(folder, threads=1) as model:
        assert relative_error(transformers_logits(back.parent), model.logits(TOKENS)) < 5e-3


def test_a_gpt2_with_a_shortened_context_is_saved_for_other_programs(tmp_path):
    folder = tiny_model("gpt2", tmp_path / "source")
    with pyengine.load(folder, threads=1, overrides={"context_length": len(TOKENS)}) as model:
        for out in tmp_path / "back" / "model.safetensors", tmp_path / "short.gguf":
            model.save(out)
            assert pyengine.inspect(out).context_length == len(TOKENS)
    assert pyengine.inspect(folder).context_length > len(TOKENS)
    expected = transformers_logits(folder)
    assert relative_error(llama_cpp_logits(tmp_path / "short.gguf"), expected) < 5e-3
    assert relative_error(transformers_logits(tmp_path / "back"), expected) < 1e-4


def write_megatron(path, folder):
    settings, arrays, members = megatron_model(folder, padding=32)
    return write_nemo(path, settings, members | {"model_weights.ckpt": torch_bytes(arrays)})


@pytest.mark.parametrize(
    ("family", "write"),
    [
        ("llama", write_llama_ggml),
        ("gpt2", write_gpt2_ggml),
        ("llama", write_megatron),
        ("gpt2", write_megatron),
        ("stablelm", write_megatron),
        ("nemotron", write_megatron),
    ],
)
def test_llama_cpp_runs_containers_that_it_cannot_open(family, write, tmp_path):
    folder = tiny_model(family, tmp_path / "source", head_dim=None)
    overrides = {"rope_base": 50000, "norm_eps": 1e-5} if write is write_llama_ggml else None
    path = pyengine.convert(
        write(tmp_path / "old", folder), tmp_path / "a.gguf", overrides=overrides
    )
    assert relative_error(llama_cpp_logits(path), transformers_logits(folder)) < 5e-3


MIXES = [
    *[(family, {}, "Q5_K_M") for family in FAMILIES],
    *[("llama", {"num_hidden_layers": 8, "num_key_value_heads": 1}, q) for q in QUANTIZE_TYPES],
    *[("llama", {"hidden_size": 96}, quantize) for quantize in QUANTIZE_TYPES],
    *[("qwen3moe", {"num_experts": 8, "head_dim": 64}, q) for q in ("Q4_K_M", "IQ4_NL")],
    ("llama", {"num_hidden_layers": 80, "hidden_size": 32, "intermediate_size": 32}, "Q4_K_M"),
]


@pytest.mark.parametrize(("family", "changes", "quantize"), MIXES, ids=str)
def test_each_tensor_takes_the_type_that_llama_cpp_gives_it(family, changes, quantize, tmp_path):
    changes = {"n_embd": 256} if family == "gpt2" else WIDE | changes
    source = pyengine.convert(tiny_model(family, tmp_path, **changes), tmp_path / "source.gguf")
    ours = pyengine.convert(source, tmp_path / "ours.gguf", quantize=quantize)
    theirs = llama_cpp_quantize(source, tmp_path / "theirs.gguf", quantize)
    assert types_in(ours) == types_in(theirs)
    original = llama_cpp_logits(source)
    mine, peer = (relative_error(llama_cpp_logits(path), original) for path in (ours, theirs))
    assert mine < 1.25 * peer  # over so few logits, chance alone moves the error by a tenth


@pytest.mark.parametrize("quantize", QUANTIZE_TYPES)
def test_weights_are_as_close_as_llama_cpps(quantize, tmp_path):
    source = pyengine.convert(tiny_model("llama", tmp_path, **WIDE), tmp_path / "source.gguf")
    original = tensors_in(source)

    def squared_error(path):
        return sum(
            np.square(gguf.quants.dequantize(t.data, t.tensor_type) - original[name].data).sum()
            for name, t in tensors_in(path).items()
        )

    ours = squared_error(pyengine.convert(source, tmp_path / "ours.gguf", quantize=quantize))
    assert ours <= 1.001 * squared_error(llama_cpp_quantize(source, tmp_path / "b.gguf", quantize))


@pytest.mark.parametrize("model", ["smollm2-135m", "gpt2"])
def test_a_real_model_converts_as_with_the_gguf_package(model, tmp_path):
    from llama_cpp import Llama
    from transformers import AutoTokenizer

    folder = real.hub_folder(model)
    path = pyengine.convert(folder, tmp_path / "a.gguf", quantize="F16")
    with (
        pyengine.open_checkpoint(path) as ours,
        pyengine.open_checkpoint(real.gguf_file(model, "F16")) as theirs,
    ):
        assert ours.tensors.keys() == theirs.tensors.keys()
        for name, tensor in theirs.tensors.items():
            assert np.array_equal(ours.tensors[name].data, tensor.data), name

    back = pyengine.convert(path, tmp_path / "back" / "model.safetensors")
    original, saved = map(AutoTokenizer.from_pretrained, (folder, back.parent))
    ids = original.encode(TEXT)
    assert Llama(str(path), vocab_only=True, verbose=False).tokenize(TEXT.encode()) == ids
    assert (saved.encode(TEXT), saved.decode(ids)) == (ids, TEXT)
    assert saved.chat_template == original.chat_template
