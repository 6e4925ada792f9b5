"""Fetch a model from the hub, or bring it up to date, and print the path of its file."""

from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import loading, terminal


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="owner/name, or owner/name:TYPE for that GGUF, which is made if there is none",
    )
    loading.add_flags(parser, ("file", "revision", "overrides", "threads"))


def run(args: Namespace) -> None:
    with loading.cleaning_up_on_signals():
        path = pyengine.pull(loading.source(args), **loading.keywords(args))
    terminal.say(str(path))
