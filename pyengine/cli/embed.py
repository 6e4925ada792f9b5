"""Turn each line into a vector: a line of JSON, or a row of a NumPy file."""

import codecs
import json
import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import pyengine
from pyengine.cli import loading, terminal, values

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2:Q8_0"
_FLAGS = [name for name in loading.FLAGS if name not in ("chat_template", "eos", "draft")]
_BYTES_AT_ONCE = 1 << 14


def configure(parser: ArgumentParser) -> None:
    parser.add_argument(
        "lines", metavar="FILE", nargs="?", default="-", help="UTF-8 text (default: standard input)"
    )
    parser.add_argument(
        "-m", "--model", help="a path or owner/name[:TYPE] (default: all-MiniLM-L6-v2)"
    )
    parser.add_argument("-o", "--out", metavar="OUT.npy", help="write one array, and print nothing")
    parser.add_argument("--prompt-name", metavar="NAME", help="one of the model's, such as query")
    parser.add_argument(
        "--dimensions", type=values.positive, metavar="N", help="keep only the first N values"
    )
    parser.add_argument("--truncate", action="store_true", help="cut lines that are too long")
    loading.add_flags(parser, _FLAGS)


def run(args: Namespace) -> None:
    if args.out is not None and not args.out.endswith(".npy"):
        raise ValueError(f"--out names a .npy file, not {args.out}; for JSON, redirect the output")
    if args.model is None:
        as_published = loading.keywords(args, ["file", "revision", "quantize"])
        args.model = DEFAULT_MODEL.partition(":")[0] if as_published else DEFAULT_MODEL
    source = 0 if args.lines == "-" else Path(args.lines).expanduser()
    with open(source, "rb", closefd=source != 0) as file, loading.load(args) as model:
        batches = _embedded(model, file, args)
        if args.out is not None:
            _write_array(Path(args.out).expanduser(), batches)
            return
        for batch in batches:
            # Nine decimals keep all that a float32 of a unit vector is good for.
            for vector in batch.astype(float).round(9).tolist():
                terminal.say(json.dumps(vector))


def _embedded(
    model: pyengine.Model, file: BufferedReader, args: Namespace
) -> Iterator[NDArray[np.float32]]:
    """The first batch is empty: it checks the options, and tells the width."""
    options = {name: getattr(args, name) for name in ("prompt_name", "dimensions", "truncate")}
    yield model.embed([], **options)
    total = os.fstat(file.fileno()).st_size
    lines_done = 0
    bytes_done = 0
    with terminal.progress_bar("Embedding") as progress:
        for lines in _batches_of_lines(file):
            try:
                yield model.embed(map(_decoded, lines), **options)
            except (ValueError, pyengine.ContextOverflowError) as error:
                raise ValueError(_naming_line(error, lines_done)) from None
            lines_done += len(lines)
            bytes_done += sum(map(len, lines)) + len(lines)
            progress(bytes_done, total)


def _batches_of_lines(file: BufferedReader) -> Iterator[list[bytes]]:
    """Those that have arrived, so that a program may wait for each line's vector."""
    unfinished = bytearray()
    while chunk := file.read1(_BYTES_AT_ONCE):
        unfinished += chunk
        if b"\n" in chunk:
            *lines, rest = bytes(unfinished).split(b"\n")
            unfinished = bytearray(rest)
            yield lines
    if unfinished:
        yield [bytes(unfinished)]


def _decoded(line: bytes) -> str:
    if b"\0" in line:
        raise ValueError("It has NUL bytes, as UTF-16 and binary files do. Save it as UTF-8.")
    return line.removeprefix(codecs.BOM_UTF8).removesuffix(b"\r").decode()


def _naming_line(error: Exception, lines_before: int) -> str:
    results = getattr(error, "results", [])
    # A line that cannot be decoded ends the batch before it has a place among the results.
    index = next((i for i, each in enumerate(results) if each is error), len(results))
    problem = str(error).removeprefix(f"Item {index} of the batch: ")
    return f"line {lines_before + index + 1}: {problem.replace('truncate=True', '--truncate')}"


def _write_array(path: Path, batches: Iterable[NDArray[np.float32]]) -> None:
    """The file gets its name only once it is whole."""
    unfinished = path.with_name(f"{path.name}.{os.getpid()}.partial")
    count = 0
    try:
        with loading.cleaning_up_on_signals(), unfinished.open("wb") as stream:
            for batch in batches:
                stream.write(batch.tobytes())
                count += len(batch)
                # NumPy leaves room in a header for the count to grow, so it can be written over.
                header = {"descr": "<f4", "fortran_order": False, "shape": (count, batch.shape[1])}
                stream.seek(0)
                np.lib.format.write_array_header_1_0(stream, header)
                stream.seek(0, os.SEEK_END)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
