"""A small hub on a local port, for the real hub client. Every repository has the same files."""

import hashlib
import json
import re
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import pytest
from huggingface_hub import constants, hf_api

COMMIT = "c" * 40
NEWER = "d" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.command, self.path))
        listing = self.path.startswith("/api/")
        path = self.path.partition("?")[0].removeprefix("/api/models")
        _, _, name, _, revision, file = [*path.split("/", 5), "", "main", ""][:6]
        hub, token = self.server, self.headers["Authorization"]
        if hub.refusal:
            return self.reply(hub.refusal)
        if token == "Bearer expired":
            return self.reply(401, message="Invalid credentials in Authorization header")
        if name == "absent" or (name == "private" and token != "Bearer good"):
            return self.reply(401, "RepoNotFound")
        if name == "gated" and not listing and token != "Bearer good":
            return self.reply(403, "" if token else "GatedRepo")
        commit = hub.head if revision in ("main", "v1") else revision
        if commit not in hub.commits:
            return self.reply(404, "RevisionNotFound")
        files = hub.commits[commit]
        if listing:
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            body = json.dumps({"id": "owner/model", "sha": commit, "siblings": siblings}).encode()
            return self.reply(200, body=body)
        file = unquote(file)
        if self.headers["Range"] and hub.takes_ranges:
            first, last = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["Range"]).groups()
            part = files[file][int(first) : int(last) + 1 if last else None]
        else:
            part = None
        cut = self.command == "GET" and hub.on_download(file)
        if part is not None:
            hub.sent += len(part)
            return self.reply(206 if part else 416, body=part, commit=commit, cut=cut)
        hub.sent += len(files[file]) if self.command == "GET" else 0
        return self.reply(200, body=files[file], commit=commit, cut=cut)

    do_HEAD = do_GET

    def reply(self, status, error="", message="", body=b"", commit=COMMIT, cut=False):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.send_header("X-Error-Message", message)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with suppress(ConnectionError):  # a reader of headers hangs up
            self.wfile.write(b"" if self.command == "HEAD" else body[: 9 if cut else None])

    def log_message(self, *arguments):
        pass


class Hub(ThreadingHTTPServer):
    head = COMMIT
    takes_ranges = True
    refusal = 0  # the status of every reply, if it is set
    sent = 0  # bytes of files

    @property
    def address(self):
        return f"http://127.0.0.1:{self.server_port}"

    def publish(self, folder, commit=COMMIT):
        paths = filter(lambda path: path.is_file(), folder.rglob("*"))
        self.commits[commit] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in paths}
        self.head = commit

    def on_download(self, file):
        """Whether to hang up in the middle of it."""
        return False

    def downloads(self):
        gets = [path for method, path in self.requests if method == "GET" and "/resolve/" in path]
        return {path.split("/", 5)[5] for path in gets}

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def empty_hub(tmp_path, monkeypatch):
    hub = Hub(("127.0.0.1", 0), Handler)
    hub.requests = []
    hub.commits = {}
    address = hub.address
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "copies"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    for variable in "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN":
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    threading.Thread(target=hub.serve_forever, args=[0.01]).start()
    yield hub
    hub.stop()
