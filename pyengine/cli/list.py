"""List the models in the hub's cache, and the copies that were converted from them."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import terminal


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")


def run(args: Namespace) -> None:
    models = pyengine.list_models()
    if args.json:
        terminal.say(json.dumps(list(map(dataclasses.asdict, models)), indent=2, default=str))
    elif models:
        rows = [(m.name, m.type, terminal.megabytes(m.size), str(m.path)) for m in models]
        terminal.table([("NAME", "TYPE", "SIZE", "PLACE"), *rows], "<<><")
    else:
        terminal.note("There is no model yet. 'pyengine pull' fetches one.")
