import pytest
from support.frontends import endless_model

import pyengine
from pyengine.cli import main


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return endless_model(tmp_path_factory.mktemp("commanded"))


@pytest.fixture(scope="module")
def model(folder):
    with pyengine.load(folder, threads=1) as model:
        yield model


@pytest.fixture
def command(capfd, monkeypatch, folder):
    """Runs `pyengine` in this process, with the tiny model as its default: (status, out, err)."""
    monkeypatch.setenv("PYENGINE_MODEL", str(folder))
    monkeypatch.setattr("sys.stdin", None)

    def run(*arguments):
        try:
            status = main(list(map(str, arguments)))
        except SystemExit as exit:
            status = exit.code
        return status, *capfd.readouterr()

    return run
