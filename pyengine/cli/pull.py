"""Fetch a model from the hub, or bring it up to date, and print the path of its file."""

from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import loading, terminal

_FLAGS = ("file", "revision", "overrides", "threads")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="owner/name, or owner/name:TYPE for that GGUF, which is made if there is none",
    )
    loading.add_flags(parser, (*_FLAGS, "memory_limit"))


def run(args: Namespace) -> None:
    source = loading.source(args)
    settings = loading.keywords(args, _FLAGS)
    if args.memory_limit is not None:
        info = pyengine.inspect(source, memory_limit=args.memory_limit, **settings)
        if not info.fits:
            least = terminal.megabytes(info.memory.total)
            raise ValueError(f"{source} needs at least {least}, which is over --memory-limit")
    with loading.cleaning_up_on_signals():
        path = pyengine.pull(source, **settings)
    terminal.say(str(path))
