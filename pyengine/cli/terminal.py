"""Writing to a terminal. What a model or its files say is shown there, never obeyed."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

DIM = "2"
RED = "31"
_SECONDS_BEFORE_A_BAR = 0.3

# Unicode has a picture for each C0 control, 0x2400 further on. Replacing single characters needs
# no state, so a sequence that is split over several pieces of a stream cannot slip through.
_HARMLESS = {
    **{code: chr(0x2400 + code) for code in range(0x20) if chr(code) not in "\n\t"},
    **dict.fromkeys(range(0x7F, 0xA0), "\N{REPLACEMENT CHARACTER}"),
    ord("\r"): "",
}


def write(stream: TextIO, text: str, style: str = "") -> None:
    """Write at once. A pipe or a file gets exactly `text`; a terminal gets no control codes."""
    if stream.isatty():
        text = text.translate(_HARMLESS)
        if style and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
            text = f"\x1b[{style}m{text}\x1b[0m"
    stream.write(text)
    stream.flush()


def say(line: str = "") -> None:
    """A line of the command's result."""
    write(sys.stdout, line + "\n")


def note(line: str) -> None:
    """A line about the work, kept out of the result."""
    write(sys.stderr, line + "\n", DIM)


def complain(problem: object) -> None:
    """One line that says what went wrong."""
    message = " ".join(str(problem).split()) or type(problem).__name__
    write(sys.stderr, f"pyengine: {message}\n", RED)


def table(rows: list[tuple[str, ...]], alignment: str) -> None:
    """Columns as wide as their content. `alignment` has a "<" or ">" for each."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, alignment, widths, strict=True)
        say("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.1f} MB"


@contextmanager
def progress_bar(label: str, unit: str = "B") -> Iterator[Callable[[int, int], None]]:
    """A callback for (done, total). The bar shows only on a terminal, and not for brief work."""
    bar = None
    due = time.monotonic() + _SECONDS_BEFORE_A_BAR

    def update(done: int, total: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update(done - bar.n)
        elif sys.stderr.isatty() and time.monotonic() >= due:
            from tqdm import tqdm

            bar = tqdm(desc=label, initial=done, total=total, unit=unit, unit_scale=True)
            stack.enter_context(bar)

    with ExitStack() as stack:
        yield update


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(self.format(record))


def show_logs(verbose: bool) -> None:
    """Warnings are always shown. They can quote a model's file, so they are filtered too."""
    logging.basicConfig(format="pyengine: %(message)s", handlers=[_Notes()])
    logging.getLogger("pyengine").setLevel(logging.INFO if verbose else logging.WARNING)
    for slow_work in "pyengine.library", "pyengine.checkpoints.hub":  # downloads and conversions
        logging.getLogger(slow_work).setLevel(logging.INFO)
