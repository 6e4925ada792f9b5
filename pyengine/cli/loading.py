"""The flags that choose a model and say how to load it, and the model used when none is named."""

from __future__ import annotations

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import pyengine
from pyengine.cli import values

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TYPE = "Q8_0"

# The keywords of pyengine.load that are flags: each one's metavar and parser.
FLAGS: dict[str, tuple[str, Callable[[str], Any]]] = {
    "file": ("NAME", str),
    "revision": ("NAME", str),
    "projector": ("FILE", str),
    "tokenizer": ("SOURCE", str),
    "chat_template": ("FILE", values.read_text),
    "eos": ("TOKEN", values.token),
    "context_length": ("N", values.positive),
    "threads": ("N", values.positive),
    "quantize": ("TYPE", str),
    "kv_type": ("TYPE", str.upper),
    "memory_limit": ("SIZE", str),
    "cache_dir": ("FOLDER", str),
    "lora": ("SOURCE[:SCALE]", values.adapter),
    "draft": ("MODEL", str),
    "overrides": ("JSON", values.json_value),
}
_WHEN_REPEATED: dict[str, Any] = {"eos": "append", "lora": values.Once, "overrides": values.Once}


def add_model_flags(parser: ArgumentParser, names: Iterable[str] = FLAGS) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help="a path or owner/name[:TYPE] (default: $PYENGINE_MODEL, else SmolLM2-360M)",
    )
    add_flags(parser, names)


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("loading")
    for name in names:
        metavar, parse = FLAGS[name]
        summary = values.as_help(pyengine.LOAD_SETTINGS[name])
        flag = "--" + name.replace("_", "-")
        action = _WHEN_REPEATED.get(name, "store")
        group.add_argument(
            flag, action=action, metavar=metavar, type=values.explained(parse), help=summary
        )


def keywords(args: Namespace, names: Iterable[str] = FLAGS) -> dict[str, Any]:
    """The loading flags that were given."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def load(args: Namespace, **more: Any) -> pyengine.Model:
    loaded: pyengine.Model | None = getattr(args, "loaded", None)  # as --pipeline does up front
    if loaded:
        return loaded
    given = keywords(args, [*FLAGS, "split", "rank_timeout"])
    # A rank that waits inside MPI would never get to run a handler.
    with nullcontext() if "comm" in more else cleaning_up_on_signals():
        return pyengine.load(source(args), **given, **more)


def source(args: Namespace) -> str:
    if args.model is not None:
        return str(args.model)
    if named := os.environ.get("PYENGINE_MODEL"):
        return named
    if keywords(args, ["file", "revision", "quantize"]):  # which ask for other than the kept copy
        return DEFAULT_MODEL
    return f"{DEFAULT_MODEL}:{DEFAULT_TYPE}"


@contextmanager
def cleaning_up_on_signals() -> Iterator[None]:
    """Being ended by a signal leaves no partial download or conversion, as with Ctrl-C."""
    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        yield
