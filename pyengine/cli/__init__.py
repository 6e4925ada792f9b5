"""The `pyengine` command. Each subcommand is a module with `configure(parser)` and `run(args)`."""

import argparse
import atexit
import gc
import io
import logging
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import pyengine
from pyengine.cli import terminal

COMMANDS = {
    "run": "answer one prompt",
    "chat": "talk with a model in the terminal",
    "serve": "start an OpenAI-compatible server with a chat page",
    "info": "describe a model without loading it",
    "bench": "measure prefill and decode speed",
    "convert": "write any model as GGUF, quantized if you like",
    "perplexity": "score a text, or compare two models on it",
}
# The last two are what a shell reports for a process ended by SIGINT and by SIGPIPE.
FAILED = 1
MISUSED = 2
INTERRUPTED = 130
PIPE_CLOSED = 141


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        terminal.complain(f"{message} (see '{self.prog} --help')")
        raise SystemExit(MISUSED)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="pyengine", description="Run language models on the CPU.")
    parser.add_argument("--version", action="version", version=f"pyengine {pyengine.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, allow_abbrev=False)
        if name in arguments[:1]:  # importing the others would only slow the start
            module = import_module(f"pyengine.cli.{name}")
            command.description = module.__doc__
            command.add_argument(
                "-v", "--verbose", action="store_true", help="log the work, and show tracebacks"
            )
            command.set_defaults(run=module.run)
            module.configure(command)
            args, unknown = command.parse_known_args(arguments[1:])
            if unknown:
                command.error(_unrecognized(unknown, command))
            return args
    if set(arguments) & set(COMMANDS) and re.match("-(?!h|-help|-version)", arguments[0]):
        parser.error("the command comes first, and then its flags")
    return parser.parse_args(arguments)


def _unrecognized(words: list[str], command: argparse.ArgumentParser) -> str:
    from difflib import get_close_matches

    problem = f"unrecognized arguments: {' '.join(words)}"
    flags = re.findall(r"--[\w-]+", command.format_help())
    if close := get_close_matches(words[0].partition("=")[0], flags, n=1, cutoff=0.8):
        return f"{problem}; did you mean {close[0]}?"
    if "--model" in flags and not words[0].startswith("-"):
        return f"{problem}; put -m before a model, and quotes around a text"
    return problem


def _spare_collections() -> None:
    """Imports make many objects and no garbage. Searching them is a tenth of a short command."""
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
        sys.stdout.reconfigure(errors="backslashreplace")  # a reply may outrun the locale
    try:
        args = _parse(sys.argv[1:] if arguments is None else arguments)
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
