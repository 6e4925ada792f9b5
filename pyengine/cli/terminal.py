"""Writing to a terminal. What a model or its files say is shown there, never obeyed."""

import logging
import os
import re
import sys
import time
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TextIO

DIM = "2"
RED = "31"
_SECONDS_BEFORE_A_BAR = 0.3
_COLUMNS = 80  # of a terminal that does not say
_TAB = 8
_PIECES = re.compile(r"\s|\S+")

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


class WordWrap:
    """Writes a stream of text, and breaks a terminal's lines between words.

    Nothing is held back: a word that turns out too long for its line is moved to the next.
    """

    def __init__(self, stream: TextIO, style: str = "") -> None:
        self._stream = stream
        self._style = style
        self._wraps = stream.isatty() and os.environ.get("TERM") != "dumb"
        self._column = 0
        self._word = ""  # what has been written of the last word

    def write(self, text: str) -> None:
        if not self._wraps:
            write(self._stream, text, self._style)
            return
        # The last column stays free, since terminals differ in where the cursor is once it is full.
        width = (os.get_terminal_size(self._stream.fileno()).columns or _COLUMNS) - 1
        for piece in _PIECES.findall(text.translate(_HARMLESS)):
            self._place(piece, width)

    def _place(self, piece: str, width: int) -> None:
        cells = _TAB - self._column % _TAB if piece == "\t" else _cells(piece)
        overflows = piece != "\n" and self._column + cells > width
        if piece == "\n" or (overflows and piece.isspace()):
            self._new_line()
            return
        if overflows and _cells(self._word + piece) > width:  # it fits no line, so it is broken
            if len(piece) > 1:
                for character in piece:
                    self._place(character, width)
                return
            self._new_line()
        elif overflows:
            if back := _cells(self._word):
                self._stream.write(f"\x1b[{back}D\x1b[K")
            piece = self._word + piece
            cells += back
            self._new_line()
        write(self._stream, piece, self._style)
        self._column += cells
        self._word = "" if piece.isspace() else self._word + piece

    def _new_line(self) -> None:
        write(self._stream, "\n")
        self._column = 0
        self._word = ""


def _cells(text: str) -> int:
    """Accents take no room, and the characters of East Asia and emoji take double."""
    spacing = (each for each in text if unicodedata.category(each) not in ("Mn", "Me", "Cf"))
    return sum(2 if unicodedata.east_asian_width(each) in "WF" else 1 for each in spacing)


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
