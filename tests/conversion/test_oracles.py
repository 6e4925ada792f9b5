"""What convert writes, in the hands of llama.cpp and transformers."""

import gguf
import numpy as np
import pytest
from support import real
from support.models import FAMILIES, tiny_model

import pyengine
from pyengine.conversion import QUANTIZE_TYPES

pytestmark = pytest.mark.oracle

TOKENS = list(range(3, 67))  # more than the windows of the tiny models
WIDE = {"hidden_size": 256, "intermediate_size": 256}
TEXT = "Don't panic:  naïve café, 12345 🙂\n\n\t中文 <b>"


def llama_cpp_logits(path):
    from llama_cpp import Llama

    threads = {"n_threads": 1, "n_threads_batch": 1}
    model = Llama(str(path), n_ctx=256, logits_all=True, verbose=False, **threads)
    model.eval(TOKENS)
    return model.scores[: len(TOKENS)].copy()


def transformers_logits(folder):
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    with torch.no_grad():
        return model(torch.tensor([TOKENS])).logits[0].numpy()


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
