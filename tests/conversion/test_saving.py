import errno
import json
import os
import threading
import tracemalloc

import gguf
import numpy as np
import pytest
from support.models import FAMILIES, random_weights, tiny_config, tiny_model, write_safetensors
from support.variants import TOKENS, assert_close
from support.vocabularies import sentencepiece_metadata, tokenizer_of

import pyengine
from pyengine.architectures import describe
from pyengine.conversion import QUANTIZE_TYPES, encoding, save
from pyengine.sampling import recommended_options

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}


@pytest.fixture
def folder(tmp_path):
    return tiny_model("llama", tmp_path / "source")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out" / "model.gguf"


def logits(source, **options):
    with pyengine.load(source, threads=1, **options) as model:
        return model.logits(TOKENS)


def types_in(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


def spoil(folder, name, value):
    weights = random_weights("llama", tiny_config("llama"))
    weights[name].flat[-1] = value
    write_safetensors(folder / "model.safetensors", weights)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_survives_gguf_and_the_way_back(family, tmp_path, out):
    folder = tiny_model(family, tmp_path / "source")
    back = pyengine.convert(pyengine.convert(folder, out), tmp_path / "back" / "model.safetensors")
    assert_close(logits(out), logits(folder))
    assert_close(logits(back.parent), logits(folder))


@pytest.mark.parametrize("quantize", QUANTIZE_TYPES)
def test_quantizing_at_load_equals_converting(quantize, tmp_path, out):
    plain = pyengine.convert(tiny_model("llama", tmp_path / "source", **WIDE), tmp_path / "a.gguf")
    converted = logits(pyengine.convert(plain, out, quantize=quantize.lower()))
    assert np.array_equal(logits(plain, quantize=quantize), converted)
    assert 0.9 < np.corrcoef(converted.ravel(), logits(plain).ravel())[0, 1] < 1
    file_type = gguf.GGUFReader(out).fields["general.file_type"].contents()
    assert gguf.LlamaFileType(file_type).name == f"MOSTLY_{quantize}"


@pytest.mark.parametrize("family", ["qwen3moe", "lfm2", "gpt2", "gemma4"])
def test_saving_a_model_quantized_at_load_gives_the_converted_file(family, tmp_path, out):
    folder = tiny_model(family, tmp_path / "source")
    with pyengine.load(folder, quantize="Q5_K_M", threads=1) as model:
        saved = model.save(tmp_path / "saved.gguf", quantize="Q5_K_M")
    assert saved.read_bytes() == pyengine.convert(folder, out, quantize="Q5_K_M").read_bytes()


def test_neither_threads_nor_slabs_change_the_file(tmp_path, out, monkeypatch):
    folder = tiny_model("llama", tmp_path / "source", **WIDE)
    whole = pyengine.convert(folder, out, quantize="Q4_K_M", threads=1).read_bytes()
    monkeypatch.setattr(encoding, "SLAB_VALUES", 256 * 13)
    assert pyengine.convert(folder, out, quantize="Q4_K_M", threads=3).read_bytes() == whole
    assert not [each for each in threading.enumerate() if "quantize" in each.name]


def test_a_gguf_without_quantize_is_copied(folder, tmp_path, out):
    mixed = pyengine.convert(folder, tmp_path / "a.gguf", quantize="Q4_K_M")
    assert pyengine.convert(mixed, out).read_bytes() == mixed.read_bytes()


def test_fill_in_tokens_stay_with_their_vocabulary(folder, tmp_path, out):
    key = "tokenizer.ggml.fim_pre_token_id"
    other = tiny_model("llama", tmp_path / "other")
    words = other / "tokenizer.json"
    words.write_text(words.read_text("utf-8").replace("<|im_start|>", "<|begin|>"), "utf-8")
    with pyengine.open_checkpoint(pyengine.convert(folder, tmp_path / "a.gguf")) as source:
        source.metadata[key] = 9
        for tokenizer, kept in (None, 9), (other, None):
            with pyengine.open_checkpoint(
                pyengine.convert(source, out, tokenizer=tokenizer)
            ) as written:
                assert written.metadata.get(key) == kept


def test_quantizing_twice_works_and_warns(folder, tmp_path, out, caplog):
    once = pyengine.convert(folder, tmp_path / "a.gguf", quantize="Q8_0")
    assert not caplog.records
    twice = pyengine.convert(once, out, quantize="Q5_0")
    assert "quantized already" in caplog.text
    assert np.corrcoef(logits(twice).ravel(), logits(folder).ravel())[0, 1] > 0.98


def test_a_quantized_model_becomes_floats_in_safetensors(folder, tmp_path, out):
    source = pyengine.convert(folder, out, quantize="Q4_0")
    stored = next(t for t in gguf.GGUFReader(source).tensors if t.name == "token_embd.weight")
    with pyengine.open_checkpoint(pyengine.convert(source, tmp_path / "a.safetensors")) as saved:
        embedding = saved.tensors["model.embed_tokens.weight"].numpy()
    assert np.array_equal(embedding, gguf.quants.dequantize(stored.data, stored.tensor_type))


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_text_settings_and_recommended_sampling_are_kept(name, folder, tmp_path):
    recommended = {"do_sample": True, "temperature": 0.5, "top_k": 7, "repetition_penalty": 1.25}
    settings = json.dumps(recommended | {"eos_token_id": [2, 77]})
    (folder / "generation_config.json").write_text(settings)
    path = pyengine.convert(folder, tmp_path / "out" / name)
    with pyengine.load(folder, threads=1) as original, pyengine.load(path, threads=1) as copy:
        assert copy.render("the café 🙂") == original.render("the café 🙂")
    assert pyengine.load_tokenizer(path).end_tokens == {0, 2, 77}
    with pyengine.open_checkpoint(folder) as original, pyengine.open_checkpoint(path) as copy:
        assert recommended_options(copy) == recommended_options(original) != {}


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_the_callers_corrections_are_kept(name, folder, tmp_path):
    overrides, template = {"rope_base": 300}, "{{ messages[0].content }}!"
    path = tmp_path / "out" / name
    pyengine.convert(folder, path, overrides=overrides, chat_template=template, eos=55)
    assert_close(logits(path), logits(folder, overrides=overrides))
    assert pyengine.load_tokenizer(path).templates == {"default": template}
    assert 55 in pyengine.load_tokenizer(path).end_tokens


def test_an_adapter_is_merged(folder, tmp_path, out):
    random, target = np.random.default_rng(0), "base_model.model.model.layers.0.self_attn.q_proj"
    factors = {
        f"{target}.lora_{factor}.weight": 0.2 * random.standard_normal(shape, np.float32)
        for factor, shape in (("A", (4, 64)), ("B", (128, 4)))
    }
    (adapter := tmp_path / "adapter").mkdir()
    write_safetensors(adapter / "adapter_model.safetensors", factors)
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 4, "lora_alpha": 8}')
    merged = logits(pyengine.convert(folder, out, lora=(adapter, 0.5)))
    assert_close(merged, logits(folder, lora=(adapter, 0.5)))
    assert np.abs(merged - logits(folder)).max() > 0.1


def test_replaced_tensors_are_written(folder, out):
    with pyengine.open_checkpoint(folder) as checkpoint:
        doubled = 2 * checkpoint.tensors["lm_head.weight"].numpy()
        pyengine.convert(checkpoint.with_state_dict({"lm_head.weight": doubled}), out)
    assert_close(logits(out), 2 * logits(folder))


def test_progress_rises_to_the_size_of_the_weights(folder, out):
    calls = []
    pyengine.convert(folder, out, quantize="Q8_0", progress=lambda *call: calls.append(call))
    total = sum(tensor.n_bytes for tensor in gguf.GGUFReader(out).tensors)
    assert calls == sorted(set(calls))
    assert calls[0][0] < calls[-1][0] == total
    assert {call[1] for call in calls} == {total}


def test_memory_is_a_few_slabs_however_large_a_tensor(tmp_path, out, monkeypatch):
    folder = tiny_model("llama", tmp_path / "source", intermediate_size=2**16, num_hidden_layers=1)
    pyengine.convert(folder, out, quantize="F16")  # so that imports are not counted
    monkeypatch.setattr(encoding, "SLAB_VALUES", 2**16)
    tracemalloc.start()
    try:
        pyengine.convert(folder, out, quantize="F16", threads=2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 2 * 2**20  # a quarter of one matrix


@pytest.mark.parametrize("quantize", [None, "F16", "Q8_0"])
@pytest.mark.parametrize(
    ("name", "value", "stored"),
    [("lm_head.weight", np.nan, "output.weight"), ("model.norm.weight", np.inf, "output_norm")],
)
def test_weights_that_are_not_finite_are_named(name, value, stored, quantize, folder, out):
    spoil(folder, name, value)
    with pytest.raises(pyengine.ModelFileError, match=f"{stored}|{name}"):
        pyengine.convert(folder, out, quantize=quantize)
    assert not list(out.parent.glob("*"))


def test_a_weight_beyond_f16_is_refused_and_fits_bf16(folder, out):
    spoil(folder, "lm_head.weight", 1e6)
    with pytest.raises(pyengine.ModelFileError, match=r"output\.weight.*65504"):
        pyengine.convert(folder, out, quantize="F16")
    assert types_in(pyengine.convert(folder, out, quantize="BF16"))["output.weight"] == "BF16"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
def test_a_failure_leaves_the_old_file_and_nothing_else(error, name, folder, tmp_path):
    def fail_half_way(written, total):
        if written > total / 2:
            raise error

    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(type(error)):
        pyengine.convert(folder, tmp_path / name, progress=fail_half_way)
    assert (tmp_path / name).read_bytes() == b"old"
    assert sorted(path.name for path in tmp_path.iterdir()) == [name, "source"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_finite_check_knows_the_edges_of_both_signs(dtype):
    def check(*values):
        tensor = pyengine.Tensor.from_array("w", np.array(values, dtype))
        assert encoding.Recoding(tensor, tensor.dtype).encoded().tobytes() == tensor.data.tobytes()

    largest = np.finfo(dtype).max
    check(largest, -largest, 0.0, -0.0, np.finfo(dtype).smallest_subnormal)
    for value in np.inf, -np.inf, np.nan, -np.nan:
        with pytest.raises(pyengine.ModelFileError, match="NaN"):
            check(largest, value, -largest)


def test_a_source_that_changes_meanwhile_is_an_error(folder, out):
    def touch_at_the_end(written, total):
        if written == total:
            os.utime(folder / "model.safetensors", (1, 1))

    with pytest.raises(pyengine.ModelFileError, match="overwritten"):
        pyengine.convert(folder, out, progress=touch_at_the_end)
    assert not out.exists()


def test_the_source_is_never_replaced(folder, tmp_path, out):
    before = pyengine.convert(folder, out).read_bytes()
    (link := tmp_path / "link.gguf").symlink_to(out)
    for source, target in (out, out), (link, out), (folder, folder / "model.safetensors"):
        with pytest.raises(ValueError, match="being read"):
            pyengine.convert(source, target, quantize="F16")
    assert out.read_bytes() == before


def test_another_models_config_is_never_replaced(folder, tmp_path):
    path = pyengine.convert(folder, tmp_path / "out" / "model.safetensors")
    pyengine.convert(folder, path)  # the same model may be saved again
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    with pytest.raises(FileExistsError, match=r"config\.json"):
        pyengine.convert(tiny_model("qwen3", tmp_path / "other"), path)
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("a.gguf", {"quantize": "Q3"}, "one of F16, BF16, Q8_0"),
        ("a.gguf", {"quantize": 4}, "one of F16, BF16, Q8_0"),
        ("a.gguf", {"threads": 0}, "threads"),
        ("a.safetensors", {"quantize": "Q8_0"}, "safetensors cannot hold Q8_0"),
        ("source", {}, "is a folder"),
        ("new/", {}, "has no file name"),
    ],
)
def test_bad_arguments_are_named(name, options, message, folder, tmp_path):
    with pytest.raises(ValueError, match=message):
        pyengine.convert(folder, f"{tmp_path}/{name}", **options)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.parametrize("name", ["model.gguf", "model.safetensors"])
@pytest.mark.parametrize(("number", "pooling"), [(1, "mean"), (2, "cls"), (3, "last")])
def test_an_embedding_model_keeps_its_pooling(name, number, pooling, folder, tmp_path):
    path = pyengine.convert(folder, tmp_path / "out" / name, overrides={"pooling_type": number})
    with pyengine.open_checkpoint(path) as checkpoint:
        assert describe(checkpoint).pooling == pooling


def test_phi3_swallows_space_whatever_its_folder_is_called(tmp_path, out):
    folder = tiny_model("phi3", tmp_path / "source")
    tokenizer = tokenizer_of(sentencepiece_metadata() | {"general.architecture": "phi3"})
    with pyengine.open_checkpoint(folder) as checkpoint:
        save(describe(checkpoint), tokenizer, checkpoint, out)
    ids = tokenizer.encode("</s> \n hi")
    assert pyengine.load_tokenizer(out).encode("</s> \n hi") == ids == tokenizer.encode("</s>hi")


def test_a_file_in_place_of_a_folder_is_named(folder):
    with pytest.raises(NotADirectoryError, match=r"config\.json is a file"):
        pyengine.convert(folder, folder / "config.json/new/model.gguf")
