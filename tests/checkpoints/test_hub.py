"""The real hub client, against a small hub on a local port."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
from huggingface_hub import constants, hf_api
from support.containers import torch_bytes, write_gguf

from pyengine.checkpoints import open_checkpoint

ARRAYS = {name: np.full((2, 4), i, "f4") for i, name in enumerate("abc", 1)}
COMMIT = "c" * 40
SMALL_FILES = ["config.json", "tokenizer.json", "chat_template.jinja", "1_Pooling/config.json"]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        listing = self.path.startswith("/api/")
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, _, revision, file = [*path.split("/", 5), "", "main", ""][:6]
        if name != "model":
            return self.reply(*{"gated": (403, "GatedRepo")}.get(name, (404, "RepoNotFound")))
        if revision not in ("main", "v1"):
            return self.reply(404, "RevisionNotFound")
        siblings = [{"rfilename": name} for name in self.server.files]
        info = json.dumps({"id": "owner/model", "sha": COMMIT, "siblings": siblings}).encode()
        return self.reply(200, body=info if listing else self.server.files[file])

    do_HEAD = do_GET

    def reply(self, status, error="", body=b""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


class Hub(HTTPServer):
    def downloads(self):
        gets = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return {path.split("/", 5)[5] for path in gets}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(("127.0.0.1", 0), Handler)
    index = {"weight_map": {name: f"{name}.bin" for name in ARRAYS}}
    hub.requests = []
    hub.files = (
        dict.fromkeys([*SMALL_FILES, "README.md", "onnx/config.json", "tf_model.h5"], b'{"x": 1}')
        | {"pytorch_model.bin.index.json": json.dumps(index).encode()}
        | {f"{name}.bin": torch_bytes({name: array}) for name, array in ARRAYS.items()}
    )
    address = f"http://127.0.0.1:{hub.server_port}"
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=hub.serve_forever, args=[0.01]).start()
    yield hub
    hub.stop()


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
    monkeypatch.setattr("pyengine.checkpoints.hub.HEADER_STEP_BYTES", 100)
    tokens = [str(number) for number in range(100)]
    path = write_gguf(tmp_path / "m.gguf", ARRAYS, fill=lambda w: w.add_token_list(tokens))
    hub.files = {"m.gguf": path.read_bytes()[:-200]}
    assert open_checkpoint("owner/model", weights=False).metadata["tokenizer.ggml.tokens"] == tokens


def test_an_interrupted_download_is_taken_up_again(hub, tmp_path):
    open_checkpoint("owner/model")
    next(tmp_path.rglob("b.bin")).unlink()
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)


def test_a_split_gguf_is_chosen_by_file(hub, tmp_path):
    write_gguf(tmp_path / "q4.gguf", ARRAYS, split_max_tensors=2)
    parts = {f"q4/{path.name}": path.read_bytes() for path in tmp_path.glob("*.gguf")}
    hub.files = parts | {"q8.gguf": b"", "config.json": b"{}"}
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


def test_without_a_network_the_cache_serves_what_it_has(hub, tmp_path):
    open_checkpoint("owner/model")
    next(tmp_path.rglob("tokenizer.json")).unlink()
    hub.stop()
    np.testing.assert_equal(open_checkpoint("owner/model").state_dict(), ARRAYS)
    with pytest.raises(ConnectionError, match="owner/other is not a local path and is not in the"):
        open_checkpoint("owner/other")
