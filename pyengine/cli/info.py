"""Describe a model and the memory it needs, from its headers alone. No weights are fetched."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace

import pyengine
from pyengine.cli import loading, terminal
from pyengine.cli.terminal import megabytes

_FLAGS = (
    "file",
    "revision",
    "projector",
    "context_length",
    "threads",
    "quantize",
    "kv_type",
    "memory_limit",
    "overrides",
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "source", nargs="?", metavar="MODEL", help="a file, folder, owner/name or owner/name:TYPE"
    )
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
        terminal.table(_rows(info, limited=args.memory_limit is not None), "<<")


def _verdict(info: pyengine.ModelInfo, limited: bool) -> str:
    budget = f"{'the limit' if limited else 'this device'} allows {megabytes(info.memory_budget)}"
    if not info.fits:
        return f"no: {budget}"
    return f"yes, with a context of {info.fitting_context:,} tokens: {budget}"


def _rows(info: pyengine.ModelInfo, limited: bool) -> list[tuple[str, ...]]:
    memory = info.memory
    return [
        ("name", info.name),
        ("architecture", f"{info.architecture}, {info.layers} layers of width {info.width}"),
        ("kind", info.kind),
        ("container", info.container),
        ("parameters", f"{info.parameters:,}"),
        ("tensors", ", ".join(f"{count} {kind}" for kind, count in info.tensor_types.items())),
        ("vocabulary", f"{info.vocabulary_size:,} tokens"),
        ("pictures", "yes" if info.vision else "no"),
        ("context", f"{info.context_length:,} tokens, at most {info.max_context_length:,}"),
        ("memory", f"{megabytes(memory.total)} with the context full"),
        ("  weights", megabytes(memory.weights)),
        ("  state", f"{megabytes(memory.state)} as {info.kv_type}"),
        ("  scratch", megabytes(memory.scratch)),
        ("  overhead", megabytes(memory.overhead)),
        ("fits", _verdict(info, limited)),
        ("CPU target", info.target),
        ("threads", str(info.threads)),
        *(("assumed", key) for key in info.assumed),
        *(("note", note) for note in info.notes),
    ]
