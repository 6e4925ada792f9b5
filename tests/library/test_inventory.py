"""`pyengine list` and `pyengine rm`."""

import io
import json
import re

import pytest
from support.containers import written
from support.hub import COMMIT

import pyengine
from pyengine.cli import main


@pytest.fixture
def stocked(hub, original, tmp_path):
    """Two GGUFs of one repository; the weights of another, and a copy converted from them."""
    pyengine.pull("o/m:Q8_0")
    for name, quantize in ("g-Q4_0", "Q4_0"), ("sub/g-UD-Q6_K_XL", "Q6_K"):
        pyengine.convert(original, tmp_path / f"ggufs/{name}.gguf", quantize=quantize)
    hub.publish(tmp_path / "ggufs")
    pyengine.pull("o/g:Q4_0")
    pyengine.pull("o/g:Q6_K_XL")
    hub.stop()


def names():
    return [model.name for model in pyengine.list_models()]


def stored_bytes(tmp_path):
    paths = [path for folder in ("cache", "copies") for path in (tmp_path / folder).rglob("*")]
    return sum(path.stat().st_size for path in paths if path.is_file() and not path.is_symlink())


def test_each_listed_name_loads_that_file(stocked, capfd):
    models = pyengine.list_models()
    assert [(model.name, model.type) for model in models] == [
        ("o/g:Q4_0", "Q4_0"),
        ("o/g:UD-Q6_K_XL", "UD-Q6_K_XL"),
        ("o/m", "F32"),
        ("o/m:Q8_0", "Q8_0"),
    ]
    for model in models:
        assert model.size == model.path.stat().st_size
        by_name, by_path = map(pyengine.inspect, (model.name, model.path))
        assert by_name.tensor_types == by_path.tensor_types
    assert main(["list"]) == 0
    assert re.search(r"^o/m:Q8_0 +Q8_0 +[\d.]+ MB +\S+m-Q8_0\.gguf$", capfd.readouterr().out, re.M)


def test_nothing_is_listed_before_there_is_a_cache(empty_hub, capfd):
    assert main(["list", "--json"]) == 0
    assert json.loads(capfd.readouterr().out) == []


@pytest.mark.parametrize(
    ("name", "keep_copies", "gone"),
    [
        ("o/g:q4_0", False, {"o/g:Q4_0"}),
        ("O/G", False, {"o/g:Q4_0", "o/g:UD-Q6_K_XL"}),
        ("o/m:Q8_0", False, {"o/m:Q8_0"}),
        ("o/m", False, {"o/m", "o/m:Q8_0"}),
        ("o/m", True, {"o/m"}),
    ],
)
def test_rm_frees_what_it_says_and_keeps_the_rest(stocked, tmp_path, name, keep_copies, gone):
    listed = set(names())
    stored = stored_bytes(tmp_path)
    said = pyengine.remove_model(name, keep_copies=keep_copies, dry_run=True)
    assert stored_bytes(tmp_path) == stored
    assert pyengine.remove_model(name, keep_copies=keep_copies) == said
    assert stored_bytes(tmp_path) == stored - sum(said.values())
    assert set(names()) == listed - gone


@pytest.mark.parametrize(("answer", "status"), [("y\n", 0), ("n\n", 1), ("", 1)])
def test_the_command_says_what_it_will_delete_and_asks(stocked, capfd, monkeypatch, answer, status):
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    assert main(["rm", "o/m:Q8_0"]) == status
    assert "m-Q8_0.gguf" in capfd.readouterr().out
    assert ("o/m:Q8_0" in names()) == bool(status)


@pytest.mark.parametrize("name", ["o/g:F16", "o/g", "o/moved"])
def test_rm_follows_no_link_out_of_the_caches(stocked, tmp_path, name):
    precious = written(tmp_path / "elsewhere/own.gguf", b"precious")
    (tmp_path / f"cache/models--o--g/snapshots/{COMMIT}/own-F16.gguf").symlink_to(precious)
    (tmp_path / "cache/models--o--moved").symlink_to(precious.parent)
    pyengine.remove_model(name)
    assert precious.read_bytes() == b"precious"


def test_rm_takes_no_path_and_no_part_of_a_name(stocked, tmp_path):
    before = names()
    for name in str(tmp_path / "ggufs/g-Q4_0.gguf"), "../ggufs", "o/*", "o", "o/g:Q4", "o/x":
        with pytest.raises((ValueError, FileNotFoundError), match="cached model"):
            pyengine.remove_model(name)
    assert names() == before


def test_a_damaged_repository_can_be_deleted(stocked, tmp_path):
    folder = tmp_path / "cache/models--o--g"
    next(folder.glob("blobs/*")).unlink()
    pyengine.remove_model("o/g")
    assert not folder.exists()
