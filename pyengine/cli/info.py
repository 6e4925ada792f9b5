"""Describe a model and the memory it needs, from its header alone."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import loading, terminal
from pyengine.cli.terminal import megabytes

_FLAGS = ("file", "revision", "context_length", "threads", "quantize", "kv_type", "overrides")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="MODEL", help="the same as -m MODEL")
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    loading.add_model_flags(parser, _FLAGS)


def run(args: Namespace) -> None:
    if args.source is not None and args.model is not None:
        raise ValueError("name the model once: as MODEL or with -m")
    source = loading.source(args) if args.source is None else args.source
    info = pyengine.inspect(source, **loading.keywords(args))
    if args.json:
        terminal.say(json.dumps(dataclasses.asdict(info), indent=2))
    else:
        terminal.table(_rows(info), "<<")


def _rows(info: pyengine.ModelInfo) -> list[tuple[str, ...]]:
    memory = info.memory
    return [
        ("name", info.name),
        ("architecture", f"{info.architecture}, {info.layers} layers of width {info.width}"),
        ("container", info.container),
        ("parameters", f"{info.parameters:,}"),
        ("tensors", ", ".join(f"{count} {kind}" for kind, count in info.tensor_types.items())),
        ("vocabulary", f"{info.vocabulary_size:,} tokens"),
        ("context", f"{info.context_length:,} tokens, at most {info.max_context_length:,}"),
        ("memory", f"{megabytes(memory.total)} with the context full"),
        ("  weights", megabytes(memory.weights)),
        ("  state", f"{megabytes(memory.state)} as {info.kv_type}"),
        ("  scratch", megabytes(memory.scratch)),
        ("  overhead", megabytes(memory.overhead)),
        ("CPU target", info.target),
        ("threads", str(info.threads)),
        *(("assumed", key) for key in info.assumed),
        *(("note", note) for note in info.notes),
    ]
