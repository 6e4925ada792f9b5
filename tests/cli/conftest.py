# ruff: noqa: F401, F811 (fixtures are imported to be found by name)
import pytest
from support.frontends import folder, model

from pyengine.cli import main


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
