import io
import pickle
import sys
import zipfile

import numpy as np
import pytest
from support.containers import Name, View, pickled, torch_bytes, written, zip_bytes

from pyengine.checkpoints import archives, open_checkpoint
from pyengine.errors import Error, ModelFileError, UnsupportedModelError

STORAGE = np.arange(24, dtype="f4")
GRID = STORAGE.reshape(4, 6)
FORMS = {"zip": {}, "old": {"old": True}, "deflated": {"compression": zipfile.ZIP_DEFLATED}}
forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


@pytest.fixture
def opened(tmp_path):
    return lambda content: open_checkpoint(written(tmp_path / "model.pt", content))


@forms
def test_views_of_one_storage(opened, form):
    views = {
        "whole": (View(STORAGE, 0, (4, 6), (6, 1)), GRID),
        "rows": (View(STORAGE, 6, (2, 6), (6, 1)), GRID[1:3]),
        "transposed": (View(STORAGE, 0, (6, 4), (1, 6)), GRID.T),
        "strided": (View(STORAGE, 7, (3, 2), (6, 3)), GRID[1:, 1::3]),
        "expanded": (View(STORAGE, 0, (3, 6), (0, 1)), GRID[[0, 0, 0]]),
        "scalar": (View(STORAGE, 23, (), ()), GRID[3, 5]),
        "empty": (View(STORAGE, 99, (0, 6), (6, 1)), GRID[:0]),
        "other": (np.arange(3), np.arange(3)),
    }
    checkpoint = opened(torch_bytes({name: view for name, (view, _) in views.items()}, **form))
    state = checkpoint.state_dict()
    np.testing.assert_equal(state, {name: expected for name, (_, expected) in views.items()})
    assert np.shares_memory(state["whole"], state["rows"])


def test_a_trainers_checkpoint_has_its_weights_under_their_own_names(opened):
    saved = {"epoch": 3, "state_dict": {"a.weight": GRID}, "optimizer": [{"lr": 0.5, 0: GRID}]}
    checkpoint = opened(torch_bytes(saved))
    assert list(checkpoint.tensors) == ["a.weight", "optimizer.0.0"]
    assert checkpoint.metadata == {"epoch": 3, "optimizer.0.lr": 0.5}


@forms
@pytest.mark.parametrize("view", [(1, (4, 6), (6, 1)), (0, (4, 3), (7, 2)), (0, (2,), (-1,))])
def test_a_view_must_lie_inside_its_storage(opened, form, view):
    with pytest.raises(ModelFileError, match=r"tensor t needs|impossible"):
        opened(torch_bytes({"t": View(STORAGE, *view), "next": GRID}, **form))


@forms
def test_an_unsupported_dtype_is_named(opened, form):
    with pytest.raises(UnsupportedModelError, match=r"ComplexFloatStorage \(t\)"):
        opened(torch_bytes({"t": np.ones(2, "c8")}, **form))


@forms
@pytest.mark.parametrize(
    "name", ["os.mkdir", "this.s", "torch.load", "torch.storage._load_from_bytes"]
)
def test_any_other_global_is_refused_and_nothing_runs(opened, tmp_path, form, name):
    with pytest.raises(ModelFileError, match=f"names '{name}'"):
        opened(torch_bytes({"t": GRID, "x": Name(name, (str(tmp_path / "made"),))}, **form))
    assert [path.name for path in tmp_path.iterdir()] == ["model.pt"]
    assert "this" not in sys.modules


def test_the_opening_pickles_of_the_old_form_are_checked_too(opened):
    content = torch_bytes({}, old=True).replace(pickled(1001), pickled(Name("os.getpid", ())))
    with pytest.raises(ModelFileError, match=r"names 'os\.getpid'"):
        opened(content)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_each_binary_protocol_reads(opened, protocol):
    saved = {"a": [1, 2**70, -0.5], "b": (None, True, "é"), "state": io.BytesIO(b"x")}
    metadata = opened(zip_bytes({"m/data.pkl": pickle.dumps(saved, protocol)})).metadata
    assert metadata == {"a.0": 1, "a.1": 2**70, "a.2": -0.5, "b.0": None, "b.1": True, "b.2": "é"}


def test_a_pickle_that_holds_itself_is_refused(opened):
    loop = []
    loop.append(loop)
    with pytest.raises(ModelFileError, match="holds itself"):
        opened(zip_bytes({"m/data.pkl": pickle.dumps(loop)}))


@pytest.mark.parametrize("name", ["../x", "m/../../x", "/x"])
def test_a_member_outside_the_archive_is_refused(opened, name):
    with pytest.raises(ModelFileError, match="lies outside"):
        opened(zip_bytes({"m/data.pkl": pickled({}), name: b""}))


def test_an_archive_that_expands_absurdly_is_refused(opened, monkeypatch):
    monkeypatch.setattr(archives, "SPARE_BYTES", 0)
    with pytest.raises(ModelFileError, match="expands more than 100 times"):
        opened(torch_bytes({"t": np.zeros(2**20, "f4")}, **FORMS["deflated"]))


@forms
def test_a_file_cut_anywhere_is_incomplete(opened, form):
    content = torch_bytes({"a": GRID, "b": GRID}, **form)
    for size in range(20, len(content), 11):
        with pytest.raises(ModelFileError, match="incomplete"):
            opened(content[:size])


@forms
@pytest.mark.filterwarnings("ignore:invalid escape sequence")
def test_random_damage_reads_or_gives_one_of_our_errors(opened, form):
    content = torch_bytes({"a": GRID, "b": View(STORAGE, 7, (3, 2), (6, 3))}, **form)
    random, refused = np.random.default_rng(0), 0
    for _ in range(300):
        damaged = bytearray(content)
        damaged[random.integers(len(content))] = random.integers(256)
        try:
            opened(damaged).state_dict()
        except Error:
            refused += 1
    assert refused > 50


@pytest.mark.oracle
@pytest.mark.parametrize("zipped", [True, False])
def test_files_that_torch_wrote(tmp_path, zipped):
    import torch

    grid = torch.arange(24.0).reshape(4, 6)
    kinds = ["float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
    saved = torch.nn.BatchNorm1d(3).state_dict(keep_vars=True)
    saved.update({kind: grid.to(getattr(torch, kind)).T for kind in kinds})
    saved.update(rows=grid[1:], strided=grid[1:, 1::2], expanded=grid[0].expand(2, 6))
    torch.save({"model": saved, "step": 5}, tmp_path / "m", _use_new_zipfile_serialization=zipped)
    checkpoint = open_checkpoint(tmp_path / "m")
    assert (list(checkpoint.tensors), checkpoint.metadata) == (list(saved), {"step": 5})
    for name, tensor in saved.items():
        expected = (tensor.float() if name == "bfloat16" else tensor).detach().numpy()
        np.testing.assert_array_equal(checkpoint.tensors[name].numpy(), expected, strict=True)

    torch.save({"t": grid.to(torch.float8_e4m3fn)}, tmp_path / "small")
    with pytest.raises(UnsupportedModelError, match=r"float8_e4m3fn \(t\)"):
        open_checkpoint(tmp_path / "small")
