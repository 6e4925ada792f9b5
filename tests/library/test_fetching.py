"""Hub ids in `load`, `inspect` and `pull`, against a hub on a local port."""

import dataclasses
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support.adapters import random_factors, write_peft
from support.containers import read_hub, torch_bytes, write_gguf, written
from support.hub import COMMIT, NEWER
from support.models import tiny_model, write_safetensors

import pyengine
from pyengine.cli import main

IDS = [5, 6, 7, 8, 9]


def logits(source, **settings):
    with pyengine.load(source, threads=1, **settings) as model:
        return model.logits(IDS)


def copies(tmp_path):
    return list((tmp_path / "copies").rglob("*.gguf"))


def as_safetensors(folder):
    pass


def as_shards(folder):
    weights = read_hub(folder)[1]
    places = {name: f"part-{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(places.values()):
        write_safetensors(folder / shard, {n: w for n, w in weights.items() if places[n] == shard})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    (folder / "model.safetensors").unlink()


def as_pytorch(folder, old=False):
    written(folder / "pytorch_model.bin", torch_bytes(read_hub(folder)[1], old=old))
    (folder / "model.safetensors").unlink()


def as_old_pytorch(folder):
    as_pytorch(folder, old=True)


def as_gguf(folder):
    pyengine.convert(folder, folder / "m-F16.gguf", quantize="F16")
    (folder / "model.safetensors").unlink()


def weight_bytes(hub):
    return sum(map(len, hub.commits[hub.head].values()))


def test_a_type_is_converted_once_and_outlives_the_hub_and_its_cache(hub, original, tmp_path):
    expected = logits(pyengine.convert(original, tmp_path / "m.gguf", quantize="Q8_0"))
    np.testing.assert_array_equal(logits("o/m:Q8_0"), expected)
    [copy] = copies(tmp_path)
    made = copy.stat().st_mtime_ns
    hub.stop()
    shutil.rmtree(tmp_path / "cache")
    np.testing.assert_array_equal(logits("o/m:q8_0"), expected)
    assert pyengine.pull("o/m:Q8_0") == copy and copy.stat().st_mtime_ns == made


def test_cached_weights_are_converted_offline(hub):
    pyengine.pull("o/m")
    hub.stop()
    assert "Q4_0" in pyengine.inspect("o/m:Q4_0").tensor_types
    assert np.isfinite(logits("o/m:Q4_0")).all()
    assert pyengine.load_tokenizer("o/m:Q4_0").encode("a")


def test_loads_that_start_together_convert_once(hub, caplog):
    caplog.set_level("INFO", "pyengine.library")
    with ThreadPoolExecutor(3) as pool:
        paths = set(pool.map(pyengine.pull, ["o/m:Q8_0"] * 3))
    assert len(paths) == caplog.text.count("Converting") == 1


@pytest.mark.parametrize("family", ["llama", "qwen3", "gpt2"])
def test_quantize_maps_the_kept_copy_and_changes_no_bit(empty_hub, tmp_path, family):
    folder = tiny_model(family, tmp_path / "original")
    empty_hub.publish(folder)
    np.testing.assert_array_equal(logits("o/m", quantize="Q8_0"), logits(folder, quantize="Q8_0"))
    [copy] = copies(tmp_path)
    if family != "gpt2":
        other = tiny_model(family, tmp_path / "other", seed=1)
        pyengine.convert(other, copy, quantize="Q8_0")
        assert not np.allclose(logits("o/m", quantize="Q8_0"), logits(folder, quantize="Q8_0"))


def test_quantize_needs_no_room_for_a_copy(hub, original, tmp_path):
    written(tmp_path / "copies", b"a file where the folder would be")
    np.testing.assert_array_equal(logits("o/m", quantize="Q8_0"), logits(original, quantize="Q8_0"))


def test_pull_follows_the_branch_and_load_does_not(hub, tmp_path):
    before = logits("o/m:Q8_0")
    hub.publish(tiny_model("llama", tmp_path / "later", seed=1), NEWER)
    np.testing.assert_array_equal(logits("o/m:Q8_0"), before)
    assert [pyengine.pull("o/m:Q8_0")] == copies(tmp_path)
    assert not np.allclose(logits("o/m:Q8_0"), before)
    np.testing.assert_array_equal(logits("o/m:Q8_0", revision=COMMIT), before)


@pytest.mark.parametrize("form", [as_safetensors, as_shards, as_pytorch, as_old_pytorch, as_gguf])
def test_inspect_answers_from_headers_as_it_would_from_the_files(empty_hub, original, form):
    form(original)
    empty_hub.publish(original)
    remote = pyengine.inspect("o/m", memory_limit="1GB")
    assert empty_hub.sent < weight_bytes(empty_hub) / 8
    pyengine.pull("o/m")
    assert remote == pyengine.inspect("o/m", memory_limit="1GB")


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_inspect_foresees_the_copy(hub, tmp_path, monkeypatch, takes_ranges):
    monkeypatch.setattr("pyengine.checkpoints.hub.headers.FIRST_BYTES", 600)
    hub.takes_ranges = takes_ranges
    foreseen = pyengine.inspect("o/m:Q4_0", memory_limit="1GB")
    assert not copies(tmp_path) and not list((tmp_path / "cache").rglob("*.safetensors"))
    pyengine.pull("o/m:Q4_0")
    made = pyengine.inspect("o/m:Q4_0", memory_limit="1GB")
    assert dataclasses.asdict(foreseen) == dataclasses.asdict(made)


def of_unknown_type(folder):
    (folder / "config.json").write_text('{"model_type": "unheard_of"}')


def of_unknown_architecture(folder):
    path = write_gguf(folder / "m.gguf", read_hub(folder)[1])
    path.write_bytes(path.read_bytes().replace(b"llama", b"camel", 1))
    (folder / "model.safetensors").unlink()


def with_a_tensor_missing(folder):
    weights = read_hub(folder)[1]
    kept = {name: array.copy() for name, array in weights.items() if name != "model.norm.weight"}
    write_safetensors(folder / "model.safetensors", kept)


@pytest.mark.parametrize("spoil", [of_unknown_type, of_unknown_architecture, with_a_tensor_missing])
@pytest.mark.parametrize(
    "use", [pyengine.load, pyengine.pull, pyengine.inspect, lambda s: pyengine.convert(s, "x.gguf")]
)
def test_what_cannot_run_is_refused_before_it_is_fetched(empty_hub, original, spoil, use):
    spoil(original)
    empty_hub.publish(original)
    with pytest.raises(pyengine.Error):
        use("o/m")
    assert empty_hub.sent < weight_bytes(empty_hub) / 8


@pytest.mark.parametrize(
    ("source", "settings", "problem"),
    [
        ("o/m", {"memory_limit": "10MB"}, "memory_limit"),
        ("o/m:Q8_0", {"memory_limit": "10MB"}, "memory_limit"),
        ("o/m", {"context_length": 2**30}, "longest context"),
        ("o/m:Q3_K_S", {}, "converted only to F16"),
        ("o/m:Q8_0", {"file": "x"}, "Leave one out"),
    ],
)
def test_so_are_settings_that_cannot_be_met(hub, source, settings, problem):
    with pytest.raises(ValueError, match=problem):
        pyengine.load(source, **settings)
    assert hub.sent < weight_bytes(hub) / 8


def test_pull_takes_a_memory_limit(hub, capfd):
    assert main(["pull", "o/m:Q8_0", "--memory-limit", "10MB"]) == 1
    assert "needs at least" in capfd.readouterr().err and hub.sent < weight_bytes(hub) / 8
    assert main(["pull", "o/m:Q8_0", "--memory-limit", "1GB"]) == 0
    assert capfd.readouterr().out.endswith("m-Q8_0.gguf\n")


@pytest.mark.parametrize(("limit", "verdict"), [("10MB", "no"), ("1GB", "yes")])
def test_info_says_whether_a_model_fits(hub, capfd, limit, verdict):
    assert main(["info", "o/m:Q8_0", "--memory-limit", limit]) == 0
    assert re.search(f"^fits +{verdict}", capfd.readouterr().out, re.MULTILINE)


@pytest.mark.oracle
@pytest.mark.parametrize("zipped", [True, False])
def test_the_headers_of_what_torch_saves_are_read(empty_hub, original, zipped):
    import torch

    state = {name: torch.tensor(array) for name, array in read_hub(original)[1].items()}
    torch.save(state, original / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    (original / "model.safetensors").unlink()
    empty_hub.publish(original)
    assert pyengine.inspect("o/m").parameters == sum(tensor.numel() for tensor in state.values())
    assert empty_hub.sent < weight_bytes(empty_hub) / 8


@pytest.fixture
def answer(capfd, monkeypatch):
    def run_the_default_model():
        assert main(["run", "-q", "--threads=1", "--seed=1", "--max-tokens=8", "hi"]) == 0
        return capfd.readouterr().out

    monkeypatch.delenv("PYENGINE_MODEL", raising=False)
    monkeypatch.setattr("sys.stdin", None)
    return run_the_default_model


def test_the_default_model_is_a_kept_copy_like_any_other(hub, answer, tmp_path):
    first = answer()
    hub.stop()
    assert answer() == first
    assert [pyengine.pull("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0")] == copies(tmp_path)


def test_the_first_releases_copy_is_found_and_its_leftovers_swept(hub, original, answer, tmp_path):
    folder = tmp_path / "copies/pyengine"
    copy = pyengine.convert(original, folder / "SmolLM2-360M-Instruct-Q8_0.gguf", quantize="Q8_0")
    written(folder / ".pyengine-0123456789ab.partial", b"left by kill -9")
    answer()
    assert main(["pull"]) == 0
    assert not hub.requests and list(folder.iterdir()) == [copy]
    assert pyengine.remove_model("HuggingFaceTB/SmolLM2-360M-Instruct:Q8_0").keys() == {copy}


def test_a_copy_opens_by_name_wherever_a_source_does(hub):
    copy = pyengine.pull("o/m:Q8_0")
    hub.stop()
    pyengine.remove_model("o/m", keep_copies=True)
    assert pyengine.open_checkpoint("o/m:Q8_0").files[0].name == str(copy)
    assert pyengine.load_tokenizer("o/m:Q8_0").encode("a")


def test_a_copy_that_was_cut_short_is_made_again(hub, tmp_path):
    expected = logits("o/m:Q8_0")
    os.truncate(copies(tmp_path)[0], 50_000)
    np.testing.assert_array_equal(logits("o/m:Q8_0"), expected)


def test_pull_mends_a_download_that_was_cut_short(hub, original):
    os.truncate(pyengine.pull("o/m"), 50_000)
    with pytest.raises(pyengine.ModelFileError, match="incomplete"):
        pyengine.load("o/m")
    assert pyengine.pull("o/m").read_bytes() == (original / "model.safetensors").read_bytes()


def test_quantize_still_takes_a_repository_without_a_tokenizer(hub, original):
    files = hub.commits[COMMIT]
    hub.commits[COMMIT] = {name: files[name] for name in ("config.json", "model.safetensors")}
    expected = logits(original, quantize="Q8_0")
    np.testing.assert_array_equal(logits("o/m", quantize="Q8_0", tokenizer=original), expected)


def test_a_hub_that_limits_requests_does_not_stop_a_cached_model(hub, original):
    for name in hub.commits[COMMIT]:
        hf_hub_download("o/m", name)
    hub.refusal = 429
    np.testing.assert_array_equal(logits("o/m"), logits(original))
    assert pyengine.pull("o/m:Q8_0").is_file()


def test_an_adapter_can_be_pulled(empty_hub, tmp_path):
    write_peft(tmp_path / "adapter", random_factors("llama"))
    empty_hub.publish(tmp_path / "adapter")
    assert pyengine.pull("o/adapter").name == "adapter_model.safetensors"
