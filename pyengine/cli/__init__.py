"""The `pyengine` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

from pyengine.cli import parsing, terminal

FAILED = 1
# What a shell reports for a process that is ended by SIGINT, and by SIGPIPE.
INTERRUPTED = 130
PIPE_CLOSED = 141


def _spare_collections() -> None:
    """Imports make many objects and no garbage: collecting takes a tenth of a short command."""
    gc.set_threshold(20_000)
    atexit.register(gc.freeze)


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a subcommand and return its exit status."""
    _spare_collections()
    sys.stderr = sys.stderr or io.StringIO()  # it is None under 2>&-
    if sys.stdout is None:
        terminal.complain("standard output is closed")
        return FAILED
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack some characters. A pipe or a file gets them all, as UTF-8.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")
    try:
        args = parsing.parse(sys.argv[1:] if arguments is None else arguments)
        terminal.show_logs(args.verbose)
        getattr(args, "launch", args.run)(args)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout once more at exit, and would report the pipe then.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return PIPE_CLOSED
    except Exception as error:
        logging.getLogger(__name__).info("the command failed", exc_info=error)
        terminal.complain(error)
        return FAILED
    return 0
