import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.containers import write_gguf

from pyengine.checkpoints import Checkpoint, Tensor, open_checkpoint
from pyengine.checkpoints.files import MappedFile
from pyengine.errors import ModelFileError

ARRAYS = {name: np.full((2, 4), 1 + len(name), np.float32) for name in ("a.x", "a.yy", "b.zzz")}


@pytest.fixture
def path(tmp_path):
    path = write_gguf(tmp_path / "model.gguf", ARRAYS)
    os.utime(path, (1e9, 1e9))  # so that a change within one tick of the clock shows too
    return path


@pytest.mark.parametrize("shape", [(), (0, 3), (3, 5), (300, 301)])
def test_a_state_dict_widens_bf16_into_arrays_of_the_callers_own(shape):
    bits = np.random.default_rng(0).integers(2**16, size=shape, dtype=np.uint16)
    tensors = {name: Tensor(name, "BF16", shape, lambda: bits) for name in "ab"}
    state = Checkpoint("", "", "hub", {}, tensors).state_dict()
    state["a"][...] = 0
    assert state["b"].dtype == np.float32
    np.testing.assert_array_equal(
        state["b"].view(np.uint32), bits.astype(np.uint32) << 16, strict=True
    )


@pytest.mark.parametrize("shape", [(3, 5), (300, 301)])
def test_a_state_dict_gives_a_transpose_in_c_order(shape):
    values = np.random.default_rng(0).random(shape)
    tensors = {"a": Tensor.from_array("a", values).transposed()}
    array = Checkpoint("", "", "hub", {}, tensors).state_dict()["a"]
    assert array.flags.c_contiguous
    np.testing.assert_array_equal(array, values.T, strict=True)


def test_a_state_dict_is_read_only_views_of_the_file(path):
    checkpoint = open_checkpoint(path)
    state = checkpoint.state_dict(prefix="a.")
    np.testing.assert_equal(state, {name: ARRAYS[name] for name in ("a.x", "a.yy")})
    assert np.shares_memory(state["a.x"], checkpoint.tensors["a.x"].numpy())
    assert not state["a.x"].flags.writeable


def test_missing_names_are_named(path):
    checkpoint = open_checkpoint(path)
    with pytest.raises(KeyError, match=r"no tensor a\.yyy.*nearest.*a\.yy"):
        checkpoint.tensors["a.yyy"]
    with pytest.raises(KeyError, match="starts with c"):
        checkpoint.state_dict("c")
    with pytest.raises(KeyError, match="no tensor c, d"):
        checkpoint.with_state_dict({"c": [1.0], "d": [1.0]})
    with pytest.raises(ValueError, match=r"a\.x is \(4, 2\), not \(2, 4\)"):
        checkpoint.with_state_dict({"a.x": np.ones((4, 2))})


def test_replacing_tensors_leaves_the_original(path):
    original = open_checkpoint(path)
    ones = original.with_state_dict({"a.x": np.ones((2, 4), "f4")})
    np.testing.assert_equal(ones.state_dict(), ARRAYS | {"a.x": np.ones((2, 4))})
    np.testing.assert_equal(original.state_dict(), ARRAYS)


def test_only_writable_replacements_are_copied(path):
    original, writable = open_checkpoint(path), np.ones((2, 4), "f4")
    mapped = original.tensors["b.zzz"].numpy()
    replaced = original.with_state_dict({"a.x": writable, "a.yy": mapped})
    writable[:] = 0
    assert (replaced.tensors["a.x"].numpy() == 1).all()
    assert np.shares_memory(replaced.tensors["a.yy"].numpy(), mapped)


@pytest.mark.parametrize("kept", [0, None])
def test_a_file_that_is_truncated_or_overwritten_is_noticed(path, kept):
    checkpoint = open_checkpoint(path)
    path.write_bytes(path.read_bytes()[:kept])
    for use in checkpoint.verify, checkpoint.state_dict:
        with pytest.raises(ModelFileError, match="truncated or overwritten"):
            use()


@pytest.mark.parametrize("copy", [Tensor.floats, lambda tensor: tensor.transposed().numpy()])
def test_no_copy_comes_from_a_file_that_is_cut_while_it_is_read(tmp_path, monkeypatch, copy):
    def look_and_then_cut(file):
        view = look(file)
        os.truncate(path, 0)
        return view

    path = write_gguf(tmp_path / "m.gguf", {"a": np.ones((256, 256), np.float16)})
    tensor = open_checkpoint(path).tensors["a"]
    look = MappedFile.view
    monkeypatch.setattr(MappedFile, "view", look_and_then_cut)
    with pytest.raises(ModelFileError, match="truncated or overwritten"):
        copy(tensor)


def test_a_file_that_is_replaced_by_renaming_stays_usable(path):
    checkpoint = open_checkpoint(path)
    shutil.move(write_gguf(path.with_name("new"), {"c": ARRAYS["a.x"]}), path)
    np.testing.assert_equal(checkpoint.state_dict(), ARRAYS)


def test_arrays_outlive_their_checkpoint(path):
    with open_checkpoint(path) as checkpoint:
        state = checkpoint.state_dict()
    np.testing.assert_equal(state, ARRAYS)
    with pytest.raises(ValueError, match="is closed"):
        checkpoint.tensors["a.x"].numpy()


def test_closing_gives_back_every_descriptor(path):
    gc.collect()
    before = len(list(Path("/dev/fd").iterdir()))
    checkpoints = [open_checkpoint(path) for _ in range(20)]
    for checkpoint in checkpoints:
        checkpoint.state_dict()
        checkpoint.close()
    assert len(list(Path("/dev/fd").iterdir())) == before


def test_opening_a_local_file_imports_nothing_heavy(path):
    program = (
        "import sys; from pyengine.checkpoints import open_checkpoint;"
        "open_checkpoint(sys.argv[1]).state_dict(); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", program, path], text=True).split()
    assert not {"gguf", "huggingface_hub", "yaml", "tarfile", "torch"}.intersection(modules)
