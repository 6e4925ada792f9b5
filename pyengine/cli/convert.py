"""Write a model from any container as one GGUF file, a tensor at a time."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path

import pyengine
from pyengine.cli import loading, terminal

_TYPE_NAME = re.compile(r"I?Q\d_\w+|B?F16|F32", re.IGNORECASE)
_FLAGS = (
    "quantize",
    "lora",
    "projector",
    "file",
    "revision",
    "tokenizer",
    "chat_template",
    "eos",
    "overrides",
    "threads",
)


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", help="a file, folder or hub id")
    parser.add_argument("out", metavar="OUT.gguf", help="the file to write")
    parser.add_argument("-f", "--force", action="store_true", help="replace OUT if it exists")
    loading.add_flags(parser, _FLAGS)


def run(args: Namespace) -> None:
    if _TYPE_NAME.fullmatch(args.out):  # as llama-quantize takes it
        raise ValueError(f"name the file to write, then the type: OUT.gguf --quantize {args.out}")
    if Path(args.out).expanduser().is_file() and not args.force:
        raise FileExistsError(f"{args.out} exists; pass --force to replace it")
    with loading.cleaning_up_on_signals(), terminal.progress_bar("Converting") as progress:
        path = pyengine.convert(args.source, args.out, progress=progress, **loading.keywords(args))
    terminal.note(f"Wrote {path} ({terminal.megabytes(path.stat().st_size)})")
    with pyengine.open_checkpoint(path) as written:
        if written.projector:
            terminal.note(f"Pictures go through {written.projector()}")
