"""The flags that choose a model and say how to load it, and the model used when none is named."""

from __future__ import annotations

import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pyengine
from pyengine.cli import terminal, values

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_TYPE = "Q8_0"

# Keywords of pyengine.load: the metavar, the parser and the help of each one's flag.
FLAGS: dict[str, tuple[str, Any, str]] = {
    "file": ("NAME", str, "which file to take from a folder or hub repository"),
    "revision": ("NAME", str, "a branch, tag or commit of a hub repository"),
    "tokenizer": ("SOURCE", str, "a path or hub id to take the tokenizer from"),
    "chat_template": ("FILE", values.read_text, "a Jinja template to use in place of the model's"),
    "eos": ("TOKEN", values.token, "the id or spelling of an end token; may be repeated"),
    "context_length": ("N", values.positive, "most tokens in a prompt and its reply together"),
    "threads": ("N", values.positive, "threads to compute with (default: the fast cores)"),
    "quantize": ("TYPE", str, "turn the weights into this type, such as Q8_0 or Q4_K_M"),
    "kv_type": ("TYPE", str.upper, "F16 or Q8_0, for cached keys and values"),
    "memory_limit": ("SIZE", str, "stay within this much memory, such as 900MB"),
    "cache_dir": ("FOLDER", str, "keep computed prompts here, for later runs"),
    "lora": ("SOURCE[:SCALE]", values.adapter, "a PEFT folder or GGUF adapter"),
    "draft": ("MODEL", str, "a smaller model that drafts tokens for this one"),
    "overrides": ("JSON", values.json_value, "hyperparameters that the file lacks or has wrong"),
}
_WHEN_REPEATED: dict[str, Any] = {"eos": "append", "lora": values.Once, "overrides": values.Once}


def add_model_flags(parser: ArgumentParser, names: Iterable[str] = FLAGS) -> None:
    parser.add_argument(
        "-m",
        "--model",
        help=f"a file, folder or hub id (default: $PYENGINE_MODEL, else {DEFAULT_MODEL})",
    )
    add_flags(parser, names)


def add_flags(parser: ArgumentParser, names: Iterable[str]) -> None:
    group = parser.add_argument_group("loading")
    for name in names:
        metavar, parse, summary = FLAGS[name]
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
    given = keywords(args, [*FLAGS, "split", "rank_timeout"])
    return loaded or pyengine.load(source(args), **given, **more)


def source(args: Namespace) -> str | Path:
    if args.model is not None:
        return str(args.model)
    if named := os.environ.get("PYENGINE_MODEL"):
        return named
    # These flags ask for something other than the file that is kept.
    return DEFAULT_MODEL if keywords(args, ["file", "revision", "quantize"]) else _default_model()


def user_folder(variable: str, default: str) -> Path:
    """Our folder under one of the XDG base directories."""
    return Path(os.environ.get(variable) or Path.home() / default) / "pyengine"


def convert(source: str, out: str | Path, **settings: Any) -> Path:
    """With a progress bar. Being ended by a signal leaves no partial file, as with Ctrl-C."""
    with ExitStack() as stack:
        for number in signal.Signals:
            if number.name in ("SIGTERM", "SIGHUP") and signal.getsignal(number) == signal.SIG_DFL:
                signal.signal(number, lambda received, _: sys.exit(128 + received))
                stack.callback(signal.signal, number, signal.SIG_DFL)
        progress = stack.enter_context(terminal.progress_bar("Converting"))
        return pyengine.convert(source, out, progress=progress, **settings)


def _default_model() -> Path:
    name = f"{Path(DEFAULT_MODEL).name}-{DEFAULT_TYPE}.gguf"
    path = user_folder("XDG_CACHE_HOME", ".cache") / name
    if not path.exists():
        terminal.note(f"No model was named: fetching {DEFAULT_MODEL}, once, into {path}")
        convert(DEFAULT_MODEL, path, quantize=DEFAULT_TYPE)
    return path
