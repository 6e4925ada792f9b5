"""Converting beside llama.cpp's quantizer: time, private memory, size and KL from the original.

    python -m benchmarks.convert MODEL-F16.gguf [--types Q4_0 Q4_K_M] [--threads N] [--tokens 0]

`pyengine.convert` is timed against the quantizer inside llama-cpp-python, and the command, with
Python's start, against llama-quantize if that is on PATH. llama.cpp runs both files for the KL.
All types of a 135M model take about three minutes.
"""

import argparse
import logging
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import llama_cpp

from benchmarks.accuracy import divergence, peer_logits
from pyengine import convert
from pyengine.conversion.recipes import RECIPES
from pyengine.native.threads import default_threads


def run(*command: object) -> tuple[float, float]:
    """The seconds that a command takes, and its peak of private megabytes."""
    start, peak = time.perf_counter(), 0.0
    quiet = subprocess.DEVNULL
    with subprocess.Popen(list(map(str, command)), stdout=quiet, stderr=quiet) as process:
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            kilobytes = status.partition("RssAnon:")[2].split()[:1]  # none once it has exited
            peak = max([peak, *(int(count) / 1e3 for count in kilobytes)])
            time.sleep(0.005)
    if process.returncode:
        raise SystemExit(f"This command failed: {' '.join(map(str, command))}")
    return time.perf_counter() - start, peak


def sync(path: Path) -> float:
    """The seconds until a file is on the disk. pyengine waits for that; llama.cpp does not."""
    start = time.perf_counter()
    with path.open("rb+") as file:
        os.fsync(file.fileno())
    return time.perf_counter() - start


def medians(measure: Callable[[], Sequence[float]], rounds: int) -> list[float]:
    """A first write into fresh memory can take several times as long as the next."""
    runs = [measure() for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*runs, strict=True)]


def time_commands(source: Path, out: Path, quantize: str, threads: int) -> list[float]:
    """Our seconds and megabytes, then llama-quantize's seconds, and those of its missing sync."""
    flags = ("--quantize", quantize, "--threads", threads)
    out.unlink(missing_ok=True)
    ours = run(sys.executable, "-m", "pyengine", "convert", source, out, *flags)
    if not (program := shutil.which("llama-quantize")):
        return [*ours, math.nan, math.nan]
    out.unlink()
    return [*ours, run(program, source, out, quantize, threads)[0], sync(out)]


def time_calls(source: Path, ours: Path, theirs: Path, quantize: str, threads: int) -> list[float]:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = RECIPES[quantize].file_type, threads
    for path in (ours, theirs):
        path.unlink(missing_ok=True)
    start = time.perf_counter()
    convert(source, ours, quantize=quantize, threads=threads)
    middle = time.perf_counter()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(theirs), options):
        raise SystemExit(f"llama.cpp cannot quantize {source}; give an F16 or BF16 GGUF file.")
    return [middle - start, time.perf_counter() - middle]


def against(ours: float, theirs: float, digits: int) -> str:
    return f" against {theirs:.{digits}f}" + (f" ({ours / theirs:.3f}x)" if theirs else "")


def compare(args: argparse.Namespace, folder: Path) -> None:
    source, threads, tokens = args.model, args.threads, args.tokens
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    original = peer_logits(source, tokens, threads)[1] if tokens else None
    print("Targets: under 500 MB, times at most 1x, the same size, KL at most 1.05x.")
    for quantize in args.types:
        commands = partial(time_commands, source, ours, quantize, threads)
        seconds, megabytes, peer_seconds, undone = medians(commands, args.rounds)
        calls = partial(time_calls, source, ours, theirs, quantize, threads)
        call, peer_call = medians(calls, args.rounds)
        figures = [
            f"{megabytes:.0f} MB private",
            f"command {seconds:.2f} s{against(seconds, peer_seconds, 2)}",
            f"which leaves {undone:.2f} s of writing undone",
            f"call {call:.2f} s{against(call, peer_call, 2)}",
            f"size {ours.stat().st_size / theirs.stat().st_size:.4f}x",
        ]
        if original is not None:
            mine, peer = (
                divergence(original, peer_logits(path, tokens, threads)[1])
                for path in (ours, theirs)
            )
            figures.append(f"KL {mine:.5f}{against(mine, peer, 5)}")
        print(f"{quantize:7}", ", ".join(figures), flush=True)
        ours.unlink()
        theirs.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="an F16 or BF16 GGUF file")
    parser.add_argument("--types", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--tokens", type=int, default=1024, help="for the KL; 0 skips it")
    parser.add_argument("--rounds", type=int, default=3, help="of which the median counts")
    args = parser.parse_args()
    logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL)
    with tempfile.TemporaryDirectory() as folder:
        compare(args, Path(folder))


if __name__ == "__main__":
    main()
