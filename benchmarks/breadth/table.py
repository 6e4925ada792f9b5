"""Every public call and command, on a small and a large input, beside its fastest peer.

    python -m benchmarks.breadth MODEL.gguf [--only NAME ...]

The model needs a chat template. Needs the `oracle` and `bench` extras. A 135M model takes under
four minutes. A ratio above 1 means that pyengine is faster.
"""

import argparse
import io
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, redirect_stderr
from pathlib import Path
from random import Random

from benchmarks.breadth import commands, files, generating, scoring, text
from benchmarks.breadth.bench import Bench
from benchmarks.breadth.case import TRANSFORMERS
from benchmarks.engines import OURS, PEER, new_process

CASES = [*text.CASES, *generating.CASES, *scoring.CASES, *files.CASES, *commands.CASES]
LEAST_SECONDS = 0.02  # a quicker call is repeated
MOST_SECONDS = 3.0  # a row that has taken this long gets no further round

Clock = Callable[[], float]

_benches: list[Bench] = []  # the one of this process


def _start(bench: Bench) -> None:
    _benches.append(bench)


def cpu_time() -> float:
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _time(index: int, engine: str, label: str, seed: str, clock: Clock) -> float:
    bench = _benches[0]
    case = CASES[index]
    random = Random(seed)
    times: list[float] = []
    while sum(times) < LEAST_SECONDS:
        given = case.make(bench, case.sizes[label], random)
        with redirect_stderr(io.StringIO()):  # llama.cpp's log
            started = clock()
            case.calls[engine](bench, given)
            times.append(clock() - started)
    return statistics.fmean(times)


def rows(
    index: int, processes: Mapping[str, ProcessPoolExecutor], rounds: int, clock: Clock
) -> Iterator[str]:
    case = CASES[index]

    def turn(engine: str, label: str, seed: object) -> float:
        time.sleep(0.03)  # until the previous engine's threads have stopped spinning
        process = processes.get(engine, processes[TRANSFORMERS])
        return process.submit(_time, index, engine, label, f"{index}{label}{seed}", clock).result()

    for engine in case.calls:
        turn(engine, next(iter(case.sizes)), "loads the model, and makes the files")
    for label in case.sizes:
        runs: list[list[float]] = []
        while len(runs) < rounds and sum(map(sum, runs)) < MOST_SECONDS:
            runs.append([turn(engine, label, len(runs)) for engine in case.calls])
        times = dict(zip(case.calls, map(min, zip(*runs, strict=True)), strict=True))
        ours = times.pop(OURS)
        peer = min(times, key=times.__getitem__)
        cells = case.name, label, shown(ours), peer, shown(times[peer]), f"{times[peer] / ours:.2f}"
        yield f"| {' | '.join(cells)} |"


def shown(seconds: float) -> str:
    return f"{seconds * 1e3:,.{0 if seconds > 0.1 else 1 if seconds > 0.001 else 3}f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", default=[""], metavar="NAME", help="part of a name")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="of which the best counts")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine and 1 thread")
    args = parser.parse_args()
    chosen = [i for i, case in enumerate(CASES) if any(name in case.name for name in args.only)]
    if not chosen:
        parser.error(f"--only matches none of: {'; '.join(case.name for case in CASES)}")
    clock = cpu_time if args.cpu_time else time.perf_counter
    with ExitStack() as stack:
        bench = Bench(
            args.model, Path(stack.enter_context(tempfile.TemporaryDirectory())), args.threads
        )
        processes = {
            name: stack.enter_context(new_process()) for name in (OURS, PEER, TRANSFORMERS)
        }
        for process in processes.values():
            process.submit(_start, bench).result()
        print("| Call | Input | pyengine, ms | Fastest peer | Peer, ms | Ratio |")
        print("|---|---|--:|---|--:|--:|")
        for index in chosen:
            for row in rows(index, processes, args.rounds, clock):
                print(row, flush=True)
