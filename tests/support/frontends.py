"""Running the command and the server as their users do."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

import pyengine
from support.models import tiny_model

COMMAND = [sys.executable, "-m", "pyengine"]


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """With ignore_eos, a reply of this model goes on for longer than any test waits."""
    return tiny_model("llama", tmp_path_factory.mktemp("endless"), max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def model(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


def environment(home, **variables):
    """Keeps a child process from the hub, and from the caches and settings of whoever tests."""
    kept = {k: v for k, v in os.environ.items() if k not in ("NO_COLOR", "PYENGINE_API_KEY")}
    folders = {"XDG_CACHE_HOME": str(home), "XDG_STATE_HOME": str(home)}
    fixed = {"HF_HUB_OFFLINE": "1", "PYENGINE_MODEL": "", "TERM": "xterm"}
    return kept | folders | fixed | variables


def wait_until(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)


def is_idle():
    """Whether this process, with its servers and models, does next to no work."""
    before = time.process_time()
    time.sleep(0.2)
    return time.process_time() - before < 0.005


@contextmanager
def serving(models, name=None, **settings):
    """The URL of a real server of a model or a registry, on loopback and in a thread."""
    from pyengine.server.app import create_server, listen
    from pyengine.server.registry import Registry
    from pyengine.server.served import Served
    from pyengine.server.settings import Settings

    settings = Settings(port=0, drain_seconds=1, **settings)
    if not isinstance(models, Registry):
        served = Served(name or models.info.name, models.info, model=models)
        models = Registry([served], any_name=name is None)
    server = create_server(models, settings)
    with listen(settings) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def server_process(home, *arguments, launcher=(), **variables):
    """`pyengine serve` on loopback, and its URL."""
    command = [*launcher, *COMMAND, "serve", "--port", "0", "--threads", "1", *map(str, arguments)]
    env = environment(home, **variables)
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            announcement = process.stderr.readline()
            assert "Serving" in announcement
            yield process, re.search(r"http://[\d.:]+", announcement)[0]
        finally:
            process.kill()


@contextmanager
def request(url, path, body=None, headers=()):
    """The open response to a GET, or to a POST if there is a body. Leaving it disconnects."""
    with closing(HTTPConnection(url.removeprefix("http://"), timeout=30)) as connection:
        payload = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, payload, dict(headers))
        with connection.getresponse() as response:
            yield response


def fetch(url, path, body=None, headers=()):
    """The status and the JSON of a response."""
    with request(url, path, body, headers) as response:
        return response.status, json.load(response)


def events(url, path, body):
    """The JSON of each event of a streamed response."""
    with request(url, path, body | {"stream": True}) as response:
        assert response.status == 200
        lines = response.read().decode().splitlines()
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def metric(url, name, **labels):
    """A sample's value, as Prometheus's own parser reads it."""
    from prometheus_client.parser import text_string_to_metric_families

    with request(url, "/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    samples = [sample for family in families for sample in family.samples]
    return sum(s.value for s in samples if (s.name, s.labels) == (f"pyengine_{name}", labels))
