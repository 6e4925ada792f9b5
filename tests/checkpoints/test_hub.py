"""The real hub client, against a small hub on a local port."""

import errno
import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from filelock import FileLock
from huggingface_hub import constants, file_download, hf_hub_download
from support.containers import torch_bytes, write_gguf, written
from support.hub import COMMIT, NEWER, empty_hub  # noqa: F401

from pyengine.checkpoints import open_checkpoint
from pyengine.errors import ModelFileError

ARRAYS = {name: np.full((2, 4), i, "f4") for i, name in enumerate("abc", 1)}
SMALL_FILES = ["config.json", "tokenizer.json", "chat_template.jinja", "1_Pooling/config.json"]


@pytest.fixture
def hub(empty_hub):  # noqa: F811
    index = {"weight_map": {name: f"{name}.bin" for name in ARRAYS}}
    empty_hub.commits[COMMIT] = (
        dict.fromkeys([*SMALL_FILES, "README.md", "onnx/config.json", "tf_model.h5"], b'{"x": 1}')
        | {"pytorch_model.bin.index.json": json.dumps(index).encode()}
        | {f"{name}.bin": torch_bytes({name: array}) for name, array in ARRAYS.items()}
    )
    return empty_hub


@pytest.mark.parametrize("revision", [None, "v1"])
def test_only_what_is_needed_is_downloaded_and_only_once(hub, revision):
    checkpoint = open_checkpoint("owner/model", revision=revision)
    assert (checkpoint.name, checkpoint.metadata) == ("model", {"x": 1})
    weights = {"pytorch_model.bin.index.json", "a.bin", "b.bin", "c.bin"}
    assert weights <= hub.downloads() <= weights.union(SMALL_FILES)
    assert all(map(checkpoint.read_file, SMALL_FILES))
    hub.requests.clear()
    for pinned in revision, COMMIT:
        np.testing.assert_equal(
            open_checkpoint("owner/model", revision=pinned).state_dict(), ARRAYS
        )
    assert not hub.requests


def test_a_tokenizer_fetches_no_weights_and_they_can_follow(hub):
    assert open_checkpoint("owner/model", weights=False).read_file("chat_template.jinja")
    assert hub.downloads() <= set(SMALL_FILES)
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)


def test_the_metadata_of_a_gguf_needs_only_the_start_of_it(hub, tmp_path, monkeypatch):
    monkeypatch.setattr("pyengine.checkpoints.hub.headers.FIRST_BYTES", 100)
    tokens = [str(number) for number in range(100)]
    path = write_gguf(tmp_path / "m.gguf", ARRAYS, fill=lambda w: w.add_token_list(tokens))
    hub.commits[COMMIT] = {"m.gguf": path.read_bytes()[:-90]}
    assert open_checkpoint("owner/model", weights=False).metadata["tokenizer.ggml.tokens"] == tokens


def test_an_interrupted_download_is_taken_up_again(hub, monkeypatch):
    monkeypatch.setattr(file_download, "time", SimpleNamespace(sleep=lambda seconds: None))
    hub.on_download = lambda file: file == "b.bin"
    with pytest.raises(ConnectionError, match="did not deliver"):
        open_checkpoint("owner/model")
    del hub.on_download
    hub.requests.clear()
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)
    assert hub.downloads() == {"b.bin", "c.bin"}


def test_a_shard_that_the_cache_lacks_is_fetched_or_missed(hub, tmp_path, monkeypatch):
    open_checkpoint("owner/model")
    next(tmp_path.rglob("b.bin")).unlink()
    with monkeypatch.context() as patch, pytest.raises(ConnectionError, match="HF_HUB_OFFLINE"):
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        open_checkpoint("owner/model")
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)


@pytest.mark.parametrize("weights", [True, False])
def test_what_another_program_left_out_is_fetched_from_the_same_commit(hub, weights):
    files = hub.commits[COMMIT]
    for name in files.keys() - {"chat_template.jinja", "1_Pooling/config.json"}:
        hf_hub_download("owner/model", name)
    hub.head, hub.commits[NEWER] = NEWER, files | {"chat_template.jinja": b"newer"}
    checkpoint = open_checkpoint("owner/model", weights=weights)
    assert [*map(checkpoint.read_file, SMALL_FILES)] == [*map(files.get, SMALL_FILES)]


@pytest.mark.parametrize("other", ["q8.gguf", "model.safetensors"])
def test_what_happens_to_be_cached_does_not_choose_the_model(hub, tmp_path, other):
    weights = write_gguf(tmp_path / "m.gguf", ARRAYS).read_bytes()
    hub.commits[COMMIT] = {"q4.gguf": weights, other: b""}
    hf_hub_download("owner/model", "q4.gguf")
    hub.requests.clear()
    assert open_checkpoint("owner/model", file="q4.gguf").tensors and not hub.requests
    with pytest.raises((ValueError, ModelFileError), match=other):
        open_checkpoint("owner/model")


def test_the_librarys_own_listing_spares_the_request(hub, tmp_path):
    open_checkpoint("owner/model")
    root = tmp_path / "cache/models--owner--model"
    shutil.rmtree(root / ".pyengine")
    files = {name: {"size": 1, "blob_id": "a"} for name in hub.commits[COMMIT]}
    written(root / f"trees/{COMMIT}.json", json.dumps({"files": files}).encode())
    hub.requests.clear()
    assert open_checkpoint("owner/model").tensors and not hub.requests


def test_a_branch_that_moves_during_a_download_mixes_nothing(hub):
    hub.commits[NEWER] = hub.commits[COMMIT] | {"b.bin": torch_bytes({"b": ARRAYS["a"]})}
    hub.on_download = lambda file: setattr(hub, "head", NEWER)
    checkpoint = open_checkpoint("owner/model")
    np.testing.assert_equal(checkpoint.state_dict(), ARRAYS)
    assert all(map(checkpoint.read_file, SMALL_FILES))


def test_a_full_disk_is_named_and_the_cached_model_survives(hub, tmp_path, monkeypatch):
    def fill_disk(*arguments, **keywords):
        raise OSError(errno.ENOSPC, "No space left on device")

    open_checkpoint("owner/model")
    hub.head, hub.commits[NEWER] = NEWER, hub.commits[COMMIT] | {"new.gguf": b"new"}
    monkeypatch.setattr(file_download, "http_get", fill_disk)
    with pytest.raises(OSError, match=f"no space.*{tmp_path}.*HF_HOME"):
        open_checkpoint("owner/model", file="new.gguf")
    hub.stop()
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)


def test_a_folders_name_is_no_pattern(hub):
    hub.commits[COMMIT] = {f"[v2]/{name}": data for name, data in hub.commits[COMMIT].items()}
    assert open_checkpoint("owner/model").metadata == {"x": 1}


@pytest.mark.parametrize("source", ["owner/private", "owner/gated"])
def test_a_token_is_sent_for_files_and_for_a_header(hub, tmp_path, monkeypatch, source):
    hub.commits[COMMIT] = {"m.gguf": write_gguf(tmp_path / "m.gguf", ARRAYS).read_bytes()}
    for weights in False, True:
        monkeypatch.delenv("HF_TOKEN", raising=False)
        with pytest.raises(OSError, match="hf auth login"):
            open_checkpoint(source, weights=weights)
        monkeypatch.setenv("HF_TOKEN", "good")
        assert open_checkpoint(source, weights=weights).dialect == "gguf"


@pytest.mark.parametrize("token", ["expired", "for-other-models"])
def test_a_refused_token_is_not_taken_for_a_fault_of_the_network(hub, monkeypatch, token):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(PermissionError, match=r"refuses your token.*spelling"):
        open_checkpoint("owner/gated")


def test_a_split_gguf_is_chosen_by_file(hub, tmp_path):
    write_gguf(tmp_path / "q4.gguf", ARRAYS, split_max_tensors=2)
    parts = {f"q4/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.commits[COMMIT] = parts | {"q8.gguf": b"", "config.json": b"{}"}
    with pytest.raises(ValueError, match=r"several.*q4/q4-00001-of-00002\.gguf, q8\.gguf"):
        open_checkpoint("owner/model")
    with pytest.raises(FileNotFoundError, match=r"no file q5\.gguf.*q8\.gguf"):
        open_checkpoint("owner/model", file="q5.gguf")
    np.testing.assert_equal(open_checkpoint("owner/model", file=min(parts)).state_dict(), ARRAYS)
    assert hub.downloads() == set(parts)


@pytest.mark.parametrize(
    ("source", "revision", "error", "problem"),
    [
        ("owner/gated", None, PermissionError, "is gated"),
        ("owner/absent", None, FileNotFoundError, "neither a local path nor a model on the hub"),
        ("owner/model", "v9", FileNotFoundError, "no revision v9"),
    ],
)
def test_refusals_are_one_line(hub, source, revision, error, problem):
    with pytest.raises(error, match=problem) as raised:
        open_checkpoint(source, revision=revision)
    assert "\n" not in str(raised.value)


def test_without_a_network_the_cache_serves_what_it_has(hub, tmp_path, caplog):
    open_checkpoint("owner/model")
    next(tmp_path.rglob("tokenizer.json")).unlink()
    hub.stop()
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)
    assert "it lacks tokenizer.json" in caplog.text
    with pytest.raises(ConnectionError, match="owner/other is not a local path and is not in the"):
        open_checkpoint("owner/other")


@pytest.fixture
def quantizations(hub, tmp_path):
    """Each file's one tensor is named for its type."""
    hub.commits[COMMIT] = {
        f"m-{kind}.gguf": write_gguf(tmp_path / "m.gguf", {kind: ARRAYS["a"]}).read_bytes()
        for kind in ("Q2_K", "Q4_K_M", "Q8_0")
    }
    return hub


@pytest.mark.parametrize(
    ("source", "file", "kind"),
    [("o/m", None, "Q4_K_M"), ("o/m:q8_0", None, "Q8_0"), ("o/m", "*Q2*", "Q2_K")],
)
def test_one_quantization_is_fetched_and_then_opens_offline(quantizations, source, file, kind):
    assert list(open_checkpoint(source, file=file).tensors) == [kind]
    assert quantizations.downloads() == {f"m-{kind}.gguf"}
    quantizations.requests.clear()
    assert list(open_checkpoint(source, file=file).tensors) == [kind]
    assert not quantizations.requests


def test_a_file_that_another_program_fetched_is_found_offline_by_tag_or_glob(quantizations):
    hf_hub_download("o/m", "m-Q8_0.gguf")
    quantizations.stop()
    assert list(open_checkpoint("o/m:Q8_0").tensors) == ["Q8_0"]
    assert list(open_checkpoint("o/m", file="*q8_0.gguf").tensors) == ["Q8_0"]


def test_fetching_from_a_later_commit_leaves_earlier_files_usable_offline(quantizations):
    open_checkpoint("o/m:Q8_0")
    quantizations.head = NEWER
    quantizations.commits[NEWER] = quantizations.commits[COMMIT] | {"README.md": b"news"}
    open_checkpoint("o/m:Q2_K")
    quantizations.stop()
    assert list(open_checkpoint("o/m:Q8_0").tensors) == ["Q8_0"]


def test_the_headers_of_a_split_gguf_are_those_of_the_whole(hub, tmp_path):
    (tmp_path / "parts").mkdir()
    write_gguf(tmp_path / "parts/m-Q8_0.gguf", ARRAYS, split_max_tensors=2)
    hub.publish(tmp_path / "parts")
    seen = []
    whole = open_checkpoint("o/m:Q8_0", check=seen.append)
    [headers] = seen
    assert (headers.name, headers.metadata) == (whole.name, whole.metadata)
    assert repr(headers.tensors) == repr(whole.tensors)


def test_a_killed_download_is_swept_but_a_live_one_is_not(quantizations, tmp_path):
    blobs = tmp_path / "cache/models--o--m/blobs"
    dead = written(blobs / "aaa.12345678.incomplete", b"half")
    live = written(blobs / "bbb.12345678.incomplete", b"half")
    with FileLock(tmp_path / "cache/.locks/models--o--m/bbb.lock"):
        open_checkpoint("o/m")
    assert live.exists() and not dead.exists()


def test_a_shard_that_the_hub_lacks_is_named_before_the_others_are_fetched(hub):
    del hub.commits[COMMIT]["c.bin"]
    with pytest.raises(ModelFileError, match=r"incomplete on the hub: it lacks c\.bin"):
        open_checkpoint("owner/model")
    assert "a.bin" not in hub.downloads()
