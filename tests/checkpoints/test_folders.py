import json
import os
from pathlib import Path

import numpy as np
import pytest
from support.containers import torch_bytes, write_gguf, write_tar, written, zip_bytes
from support.models import write_safetensors

from pyengine.checkpoints import is_hub_id, open_adapter, open_checkpoint
from pyengine.errors import ModelFileError, UnsupportedModelError

ARRAYS = {name: np.arange(1, 7, dtype="f4").reshape(2, 3) * i for i, name in enumerate("abc", 1)}


def safetensors_bytes(index, data=bytes(range(1, 65))):
    header = json.dumps(index).encode()
    header += b" " * (1 - len(header) % 2)  # which puts the data at an odd address
    return len(header).to_bytes(8, "little") + header + data


def entry(dtype="F32", shape=(2,), offsets=(0, 8)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def write_shards(folder, stem="model.safetensors", save=write_safetensors):
    save(folder / "one", {"a": ARRAYS["a"]})
    save(folder / "two", {name: ARRAYS[name] for name in "bc"})
    index = {"weight_map": {"a": "one", "b": "two", "c": "two"}}
    (folder / f"{stem}.index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("dtype", "code"),
    [
        *zip(
            ["F64", "F32", "F16", "I64", "I32", "I16", "I8", "U8", "BOOL"], "dfeqihbB?", strict=True
        )
    ],
)
def test_safetensors_at_an_odd_address(tmp_path, dtype, code):
    expected = np.arange(6).reshape(2, 3).astype(code)
    index = {"t": entry(dtype, (2, 3), (0, expected.nbytes)), "__metadata__": {"by": "me"}}
    checkpoint = open_checkpoint(
        written(tmp_path / "t", safetensors_bytes(index, expected.tobytes()))
    )
    assert checkpoint.tensors["t"].data.ctypes.data % 2 == 1
    assert checkpoint.metadata == {"by": "me"}
    np.testing.assert_array_equal(checkpoint.tensors["t"].numpy(), expected, strict=True)


@pytest.mark.parametrize(
    ("index", "problem"),
    [
        ({"t": entry(offsets=(0, 12))}, "has 12 bytes"),
        ({"t": entry(offsets=(-8, 0))}, "impossible"),
        ({"t": entry(shape=("2",))}, "impossible"),
        ({"t": entry(offsets=(60, 68))}, "incomplete.*tensor t"),
        ({"t": entry(), "u": entry(offsets=(4, 12))}, "t and u overlap"),
        ({"t": {"dtype": "F32"}}, "lacks 'shape'"),
        ({"t": 3}, "damaged"),
    ],
)
def test_an_impossible_safetensors_index_is_refused(tmp_path, index, problem):
    with pytest.raises(ModelFileError, match=problem):
        open_checkpoint(written(tmp_path / "t", safetensors_bytes(index)))


def test_safetensors_cut_anywhere_is_incomplete(tmp_path):
    write_safetensors(tmp_path / "whole", ARRAYS)
    content = (tmp_path / "whole").read_bytes()
    for size in range(9, len(content), 7):
        with pytest.raises(ModelFileError, match=f"incomplete: it has {size} bytes.* needs"):
            open_checkpoint(written(tmp_path / "cut", content[:size]))


def test_an_unsupported_dtype_is_named_with_its_tensor(tmp_path):
    with pytest.raises(UnsupportedModelError, match=r"F8_E4M3 \(t\)"):
        open_checkpoint(written(tmp_path / "t", safetensors_bytes({"t": entry("F8_E4M3")})))


def test_a_folder_has_its_config_and_companions(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", ARRAYS)
    written(tmp_path / "config.json", b'\xef\xbb\xbf{\r\n"width": 3}\r\n')
    written(tmp_path / "1_Pooling/config.json", b"{}")
    for source in tmp_path, tmp_path / "model.safetensors":
        checkpoint = open_checkpoint(source)
        assert (checkpoint.name, checkpoint.metadata) == (tmp_path.name, {"width": 3})
        assert checkpoint.read_file("1_Pooling/config.json") == b"{}"
        assert checkpoint.read_file("tokenizer.json") is None
    with pytest.raises(ModelFileError, match="outside"):
        checkpoint.read_file("../x")


def test_shards_follow_their_index_and_not_the_folder(tmp_path):
    write_shards(tmp_path)
    write_safetensors(tmp_path / "consolidated.safetensors", {"other": ARRAYS["a"]})
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), ARRAYS)
    (tmp_path / "two").unlink()
    with pytest.raises(ModelFileError, match="incomplete: it lacks two"):
        open_checkpoint(tmp_path)


def test_pytorch_shards(tmp_path):
    write_shards(tmp_path, "pytorch_model.bin", lambda path, part: written(path, torch_bytes(part)))
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), ARRAYS)


@pytest.mark.parametrize(
    ("weight_map", "problem"),
    [
        ({"a": "x" * 300}, "lacks xxx"),
        ({"z": "one"}, "lack: z"),
        ({}, "no tensors"),
        (3, "damaged"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, weight_map, problem):
    write_shards(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(ModelFileError, match=problem):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    "save", [write_safetensors, lambda path, arrays: written(path, torch_bytes(arrays, old=True))]
)
def test_zeros_at_the_end_are_refused_in_a_model_but_not_in_a_bare_file(tmp_path, save):
    last = {"last": np.zeros((4, 4), "f4")}  # the old form's storages are written in reverse
    save(tmp_path / "model.bin", ARRAYS | last if save is write_safetensors else last | ARRAYS)
    assert not open_checkpoint(tmp_path).tensors["last"].numpy().any()
    written(tmp_path / "config.json", b"{}")
    with pytest.raises(ModelFileError, match="only zeros from tensor last"):
        open_checkpoint(tmp_path)


def test_a_tokenizer_needs_no_weights(tmp_path):
    written(tmp_path / "tokenizer.json", b"{}")
    assert open_checkpoint(tmp_path, weights=False).read_file("tokenizer.json") == b"{}"
    with pytest.raises(ModelFileError, match="holds no model"):
        open_checkpoint(tmp_path)


def test_several_models_in_a_folder_need_a_choice(tmp_path):
    for name in "ab":
        write_gguf(tmp_path / f"{name}.gguf", {name: ARRAYS[name]})
    with pytest.raises(ValueError, match=r"several models.*a\.gguf, b\.gguf"):
        open_checkpoint(tmp_path)
    assert list(open_checkpoint(tmp_path, file="b.gguf").tensors) == ["b"]


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"", "is empty"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (bytes(5000), "nothing but zeros"),
        (b"algg\x01\0\0\0 and so on", "LoRA adapter"),
        (b"GG", "incomplete"),
        (b"Dear diary, today...", "is not a model"),
        (zip_bytes({"notes.txt": b""}), "zip archive but no PyTorch"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_model_says_what_it_is(tmp_path, content, problem):
    written(tmp_path / "model.safetensors", content)
    with pytest.raises(ModelFileError, match=problem):
        open_checkpoint(tmp_path)


def test_a_tar_of_other_things_says_so(tmp_path):
    with pytest.raises(ModelFileError, match="tar archive but no NeMo"):
        open_checkpoint(write_tar(tmp_path / "m.nemo", {"notes.txt": b""}))


@pytest.mark.parametrize(
    "name", ["my model.gguf", "μοντέλο.gguf", "M.GGUF", "model", "m.safetensors", "x.gguf/m.gguf"]
)
def test_names_do_not_matter(tmp_path, monkeypatch, name):
    path = written(tmp_path / name, write_gguf(tmp_path / "first", ARRAYS).read_bytes())
    (tmp_path / "link").symlink_to(path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    for source in path, name, f"~/{name}", "link", Path(name).parts[0]:
        np.testing.assert_equal(open_checkpoint(source).state_dict(), ARRAYS)


@pytest.mark.parametrize(
    "source", ["model", "./a/b", "a/b/c", "~/b", "models/typo", "a/b.GGUF", "a/b/", Path("a/b")]
)
def test_a_mistyped_path_does_not_go_to_the_hub(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    assert is_hub_id("a/b")
    assert not is_hub_id(source)
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        open_checkpoint(source)


def test_arguments_that_cannot_apply_are_refused(tmp_path):
    path = write_gguf(tmp_path / "m.gguf", ARRAYS)
    os.mkfifo(tmp_path / "pipe")
    for source, arguments, problem in [
        (path, {"file": "x"}, "is a file"),
        (path, {"revision": "main"}, "local path"),
        ("", {}, "empty"),
        (tmp_path / "pipe", {}, "pipe or a device"),
    ]:
        with pytest.raises(ValueError, match=problem):
            open_checkpoint(source, **arguments)


@pytest.mark.parametrize(
    "name",
    ["../x", r"..\..\x", r"a\..\..\x", "C:/x", "C:x", "./C:/x", "/x", r"\x", r"\\host\x", ".. /x"],
)
def test_no_file_names_one_outside_its_folder_on_any_system(tmp_path, name):
    index = written(tmp_path / "m.index.json", json.dumps({"weight_map": {"a": name}}).encode())
    archive = written(tmp_path / "m.pt", zip_bytes({name: b""}))
    for source in index, archive, write_tar(tmp_path / "m.nemo", {name: b""}):
        with pytest.raises(ModelFileError, match="outside"):
            open_checkpoint(source)
    write_safetensors(tmp_path / "model.safetensors", ARRAYS)
    with pytest.raises(ModelFileError, match="outside"):
        open_checkpoint(tmp_path).read_file(name)


CLUTTER = [
    "training_args.bin", "optimizer.pt", "scheduler.pt", "rng_state_0.pth", "scaler.pt",
    "adapter_model.safetensors", "adapter_config.json", "consolidated.safetensors",
    "consolidated.safetensors.index.json", "consolidated.00.pth", "value_head.safetensors",
    "._model.safetensors.index.json", "._m.gguf", "mmproj-F16.gguf", "m.mmproj-Q8_0.gguf",
    "imatrix_unsloth.gguf", "m-imatrix.gguf", "mtp-m.gguf", "m-lora-f16.gguf", "m.gguf.part",
    "openvino_model.bin", "checkpoint-500/model.safetensors", "original/consolidated.00.pth",
]  # fmt: skip


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: write_safetensors(folder / "model.safetensors", ARRAYS),
        lambda folder: write_safetensors(folder / "tuned.safetensors", ARRAYS),
        lambda folder: write_gguf(folder / "m.gguf", ARRAYS),
        lambda folder: write_shards(folder),
        lambda folder: write_shards(folder, "tuned.safetensors"),
    ],
)
def test_other_files_beside_a_model_do_not_stop_it(tmp_path, save):
    save(tmp_path)
    for name in CLUTTER:
        written(tmp_path / name, b"other")
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), ARRAYS)


def test_an_index_whose_shards_are_all_gone_gives_way(tmp_path):
    write_shards(tmp_path)
    (tmp_path / "one").unlink()
    (tmp_path / "two").unlink()
    written(tmp_path / "pytorch_model.bin", torch_bytes(ARRAYS))
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), ARRAYS)


def test_a_clone_opens_the_one_model_that_git_lfs_fetched(tmp_path):
    for name in "model.safetensors", "m-Q4_0.gguf":
        written(tmp_path / name, b"version https://git-lfs.github.com/spec/v1\n")
    written(tmp_path / "optimizer.pt", b"other")
    with pytest.raises(ModelFileError, match="git lfs pull"):
        open_checkpoint(tmp_path)
    write_gguf(tmp_path / "m-Q8_0.gguf", ARRAYS)
    np.testing.assert_equal(open_checkpoint(tmp_path).state_dict(), ARRAYS)


def test_an_adapter_beside_its_model_is_taken_when_one_is_asked_for(tmp_path):
    write_safetensors(tmp_path / "model.safetensors", ARRAYS)
    write_safetensors(tmp_path / "adapter_model.safetensors", {"lora": ARRAYS["a"]})
    assert list(open_adapter(tmp_path).tensors) == ["lora"]


def test_a_tag_or_a_glob_chooses_in_a_folder_too(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    write_gguf(tmp_path / "m-Q4_0.gguf", {"a": ARRAYS["a"]})
    write_gguf(tmp_path / "Q8_0/m.gguf", ARRAYS, split_max_tensors=2)
    np.testing.assert_equal(open_checkpoint(f"{tmp_path}:q8_0").state_dict(), ARRAYS)
    assert list(open_checkpoint(tmp_path, file="*q4_0*").tensors) == ["a"]


def test_an_ollama_blob_opens_by_its_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    content = write_gguf(tmp_path / "m.gguf", ARRAYS).read_bytes()
    for name in f"blobs/sha256-{'ab' * 32}", f"blobs/sha256:{'ab' * 32}":
        written(tmp_path / name, content)
        np.testing.assert_equal(open_checkpoint(name).state_dict(), ARRAYS)
