"""Converting beside llama.cpp's quantizer: time, private memory, size and KL from the original.

    python -m benchmarks.convert MODEL-F16.gguf [--types Q4_0 Q4_K_M] [--threads N] [--tokens 0]

Each conversion runs in a fresh process, and its time includes that process's start. The peers are
the quantizer in llama-cpp-python, timed without the start, and llama-quantize if it is on PATH.
llama.cpp runs both files for the KL. All types of a 135M model take about two minutes.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from pydoc_data.topics import topics

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from pyengine.conversion.recipes import RECIPES
from pyengine.runtime.threads import default_threads

WINDOW = 256  # tokens of each passage
PASSAGES = ("execmodel", "objects", "exceptions", "import", "function", "class", "naming", "try")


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


def peer_seconds(source: Path, out: Path, quantize: str, threads: int) -> list[float]:
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype, options.nthread = RECIPES[quantize].file_type, threads
    start = time.perf_counter()
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), options):
        raise SystemExit(f"llama.cpp cannot quantize {source}; give an F16 or BF16 GGUF file.")
    seconds = [time.perf_counter() - start]
    if program := shutil.which("llama-quantize"):
        out.unlink()
        seconds.append(run(program, source, out, quantize, threads)[0])
    return seconds


def log_probabilities(path: Path, tokens: int, threads: int) -> NDArray[np.float32]:
    team = {"n_threads": threads, "n_threads_batch": threads}
    model = llama_cpp.Llama(str(path), n_ctx=WINDOW, logits_all=True, verbose=False, **team)
    rows = []
    for passage in PASSAGES[: -(-tokens // WINDOW)]:
        model.reset()
        model.eval(model.tokenize(" ".join(topics[passage].split()).encode())[:WINDOW])
        logits = model.scores[: model.n_tokens]
        shifted = logits - logits.max(1, keepdims=True)
        rows.append(shifted - np.log(np.exp(shifted).sum(1, keepdims=True)))
    return np.concatenate(rows)


def divergence(original: NDArray[np.float32], other: NDArray[np.float32]) -> float:
    return float((np.exp(original) * (original - other)).sum(1).mean())


def compare(source: Path, types: Sequence[str], threads: int, tokens: int, folder: Path) -> None:
    ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
    original = log_probabilities(source, tokens, threads) if tokens else None
    print("Targets: time at most 1.00x the faster peer, under 500 MB, KL at most 1.05x.")
    for quantize in types:
        flags = ("--quantize", quantize, "--threads", threads)
        seconds, megabytes = run(sys.executable, "-m", "pyengine", "convert", source, ours, *flags)
        peers = peer_seconds(source, theirs, quantize, threads)
        line = (
            f"{quantize:7} {seconds:6.2f} s against {' and '.join(f'{s:.2f}' for s in peers)} s "
            f"({seconds / min(peers):.2f}x), {megabytes:.0f} MB private, "
            f"size {ours.stat().st_size / theirs.stat().st_size:.4f}x"
        )
        if original is not None:
            mine, peer = (
                divergence(original, log_probabilities(path, tokens, threads))
                for path in (ours, theirs)
            )
            line += f", KL {mine:.5f} against {peer:.5f}"
            line += f" ({mine / peer:.3f}x)" if peer else ""
        print(line, flush=True)
        ours.unlink()
        theirs.unlink()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path, help="an F16 or BF16 GGUF file")
    parser.add_argument("--types", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--threads", type=int, default=default_threads())
    parser.add_argument("--tokens", type=int, default=1024, help="for the KL; 0 skips it")
    args = parser.parse_args()
    llama_cpp._logger.set_verbose(False)
    with tempfile.TemporaryDirectory() as folder:
        compare(args.model, args.types, args.threads, args.tokens, Path(folder))


if __name__ == "__main__":
    main()
