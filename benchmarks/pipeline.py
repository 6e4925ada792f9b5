"""One-thread ranks against one one-thread process: speed, memory and bytes on the wire.

python -m benchmarks.pipeline MODEL.gguf

It starts its own MPI job on this machine, and needs a core for each rank. Linux only.
"""

import argparse
import os
import random
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from functools import cache
from pathlib import Path
from time import perf_counter, sleep
from unittest.mock import patch

import pyengine

PLAIN: pyengine.Options = {"cache": False, "speculate": False, "ignore_eos": True, "temperature": 0}
REPLY_TOKENS, STREAMS, REPEATS = 48, 8, 3


def resident_bytes(process: int) -> int:
    return int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


@cache
def prompt(vocabulary_size: int, length: int) -> list[int]:
    ids = range(vocabulary_size)
    zipf = [1 / (token + 1) for token in ids]  # as in text, which reads few of the table's rows
    return random.Random(0).choices(ids, zipf, k=length)


def prefill(model: pyengine.Model) -> int:
    tokens = prompt(model.info.vocabulary_size, model.info.context_length - 1)
    model.generate(tokens, **PLAIN | {"max_tokens": 1})
    return len(tokens)


def decode(model: pyengine.Model, streams: int = 1) -> int:
    prompts = [[100 + stream] for stream in range(streams)]
    model.generate_batch(prompts, **PLAIN | {"max_tokens": REPLY_TOKENS})
    return streams * REPLY_TOKENS


Work = Callable[[pyengine.Model], int]
WORKS: list[tuple[str, Work, float]] = [
    ("long prefill", prefill, 1.7),
    ("eight streams", lambda model: decode(model, STREAMS), 1.7),
    ("one stream", decode, 0.9),
]


def rate(work: Work, model: pyengine.Model) -> float:
    started = perf_counter()
    return work(model) / (perf_counter() - started)


def report_memory(model: pyengine.Model, processes: list[int]) -> None:
    sleep(0.5)  # for the other ranks to bind their weights, which reads none of them
    interpreters = [resident_bytes(process) for process in processes]
    prefill(model)
    for rank, stage in enumerate(model.info.stages):
        share, resident = stage.memory.weights + stage.memory.state, resident_bytes(processes[rank])
        print(
            f"rank {rank}, layers {stage.layers[0]}-{stage.layers[-1]}: "
            f"{resident / 1e6:.0f} MB resident, for a share of {share / 1e6:.0f} MB and an "
            f"interpreter of {interpreters[rank] / 1e6:.0f} MB: "
            f"{resident / (share + interpreters[rank]) - 1:+.1%} (target: within 15%)"
        )


def report_traffic(model: pyengine.Model) -> None:
    from pyengine.runtime.pipeline.ring import Ring

    receive, sizes = Ring.receive, []

    def counting(ring: Ring) -> bytearray:
        sizes.append(len(message := receive(ring)))
        return message

    with patch.object(Ring, "receive", counting):
        for name, work, _ in WORKS:
            sizes.clear()
            tokens = work(model)
            print(f"{name}: {sum(sizes) / tokens:,.0f} bytes a token over a link")


def report_speed(model: pyengine.Model, alone: pyengine.Model) -> None:
    decode(alone)
    for name, work, target in WORKS:
        pairs = [(rate(work, model), rate(work, alone)) for _ in range(REPEATS)]
        split, whole = map(max, zip(*pairs, strict=True))
        print(
            f"{name}: {split:.1f} against {whole:.1f} tokens/s: "
            f"{split / whole:.2f}x (target for two ranks: {target}x)"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--context", type=int, default=2048, help="the long prefill's length")
    parser.add_argument("--split", type=float, nargs="+", help="each rank's share")
    parser.add_argument("--no-speed", action="store_true", help="only memory and traffic")
    args = parser.parse_args()
    if "PMI_RANK" not in os.environ:
        mpiexec = Path(sysconfig.get_path("scripts"), "mpiexec")
        job = ["-n", str(args.ranks), "-iface", "lo", "-genv", "UCX_NET_DEVICES", "lo"]
        program = [sys.executable, "-m", "benchmarks.pipeline", *sys.argv[1:]]
        raise SystemExit(subprocess.run([mpiexec, *job, *program]).returncode)

    from mpi4py.MPI import COMM_WORLD

    processes = COMM_WORLD.allgather(os.getpid())
    settings = {"threads": 1, "context_length": args.context}
    with pyengine.load(args.model, comm=COMM_WORLD, split=args.split, **settings) as model:
        report_memory(model, processes)
        report_traffic(model)
        if not args.no_speed:
            with pyengine.load(args.model, **settings) as alone:
                report_speed(model, alone)


if __name__ == "__main__":
    main()
