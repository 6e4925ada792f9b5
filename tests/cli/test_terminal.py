import sys

import pytest

from pyengine.cli import terminal


@pytest.mark.parametrize(
    ("on_terminal", "delay", "shown"), [(True, 0, True), (True, 100, False), (False, 0, False)]
)
def test_a_bar_is_for_long_work_on_a_terminal(monkeypatch, capsys, on_terminal, delay, shown):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: on_terminal)
    monkeypatch.setattr(terminal, "_SECONDS_BEFORE_A_BAR", delay)
    with terminal.progress_bar("Working") as progress:
        progress(1, 4)
        progress(4, 4)
    assert ("Working: 100%" in capsys.readouterr().err) == shown
