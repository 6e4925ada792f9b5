"""Every speed target in one run, beside ik_llama.cpp and llama-cpp-python.

    python -m benchmarks.targets --ik-bench PROGRAM [--chart docs/speed.svg]

Model files are taken from $GGUF_MODELS (~/.cache/gguf-models), and made there if missing.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyengine
from benchmarks import chats, steps
from benchmarks.accuracy import arithmetic_errors
from benchmarks.chart import draw
from benchmarks.compare import add_common_flags, show
from benchmarks.engines import IK, OURS, PEER, Work, geometric_mean, in_new_process, side_by_side
from benchmarks.shapes import FOLDER, shape_file

REPOSITORIES = {"smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct"}
SMALL = "smollm2-360m-Q4_0"
LARGE_FOUR_BIT = ["llama-1b-shape-Q4_0", "llama-1b-shape-Q4_K_M"]
FOUR_BIT = [SMALL, "smollm2-360m-Q4_K_M", *LARGE_FOUR_BIT]
EIGHT_BIT = ["smollm2-360m-Q8_0", "llama-1b-shape-Q8_0"]
FILES = FOUR_BIT + EIGHT_BIT

PREFILL = Work(512)
DECODE = Work(1, 48)
LONG_PREFILL = Work(4096)
DEEP_DECODE = Work(4096, 48)

Speeds = dict[str, dict[Work, dict[str, float]]]


class Figure(NamedTuple):
    what: str
    value: float
    floor: float | None
    goal: float | None = None
    form: str = "{:.2f}x"
    less_is_better: bool = False

    def __str__(self) -> str:
        sign = -1 if self.less_is_better else 1
        verdicts = [
            f"{self.form.format(bar)} {'met' if sign * self.value >= sign * bar else 'MISSED'}"
            if bar
            else ""
            for bar in (self.floor, self.goal)
        ]
        return f"{self.what:52}{self.form.format(self.value):>8}   {verdicts[0]:16}{verdicts[1]}"


def model_file(name: str) -> Path:
    path, (model, _, quantize) = FOLDER / f"{name}.gguf", name.rpartition("-")
    if model.endswith("-shape"):
        return shape_file(model.removesuffix("-shape"), quantize)
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        pyengine.convert(REPOSITORIES[model], path, quantize=quantize)
    return path


def measure_speeds(args: argparse.Namespace) -> Speeds:
    speeds: Speeds = {}
    paths = {name: model_file(name) for name in FILES}
    for name, path in paths.items():
        works = [PREFILL, DECODE, *([LONG_PREFILL, DEEP_DECODE] if name == SMALL else [])]
        speeds[name] = side_by_side(
            path, works, threads=args.threads, rounds=args.rounds, ik_bench=args.ik_bench
        )
        for work, found in speeds[name].items():
            show(path, work, found)
    return speeds


def peer_figures(speeds: Speeds) -> Iterator[Figure]:
    def ratio(names: Iterable[str], work: Work, peer: str) -> float:
        return geometric_mean(speeds[n][work][OURS] / speeds[n][work][peer] for n in names)

    if IK in speeds[SMALL][PREFILL]:
        yield Figure(f"Prefill, 4-bit files, of {IK}", ratio(FOUR_BIT, PREFILL, IK), 1.85, 2.2)
        yield Figure(f"Prefill, Q8_0, of {IK}", ratio(EIGHT_BIT, PREFILL, IK), 1.4)
        yield Figure(f"Decode, of {IK}", ratio(FILES, DECODE, IK), None)
    yield Figure(f"Prefill, 4-bit files, of {PEER}", ratio(FOUR_BIT, PREFILL, PEER), None)
    yield Figure(f"Prefill, Q8_0, of {PEER}", ratio(EIGHT_BIT, PREFILL, PEER), None)
    yield Figure(f"Decode, of {PEER}", ratio(FILES, DECODE, PEER), None)
    yield Figure(f"Prefill of 4,096, of {PEER}", ratio([SMALL], LONG_PREFILL, PEER), 2.6, 3)
    yield Figure(f"Decode after 4,096, of {PEER}", ratio([SMALL], DEEP_DECODE, PEER), 2.8, 3.3)


def step_figures(threads: int) -> Iterator[Figure]:
    costs = {name: in_new_process(steps.measure, model_file(name), threads) for name in FILES}
    for name, found in costs.items():
        print(f"{name:28}{found}", flush=True)
    share = geometric_mean(found.share_of_limit for found in costs.values())
    yield Figure("Decode, of the memory limit", share, 0.75, 0.9, "{:.0%}")
    for tokens, floor, goal in (2, 1.2, 1.05), (4, 1.6, None), (8, 2.5, None):
        cost = geometric_mean(costs[name].in_single_steps(tokens) for name in LARGE_FOUR_BIT)
        yield Figure(
            f"A step of {tokens} tokens, of a step of one", cost, floor, goal, less_is_better=True
        )


def chat_figures(threads: int) -> Iterator[Figure]:
    path = model_file(SMALL)
    gains = in_new_process(chats.speculation_gains, path, threads)
    for name in ("quoting", "editing"):
        yield Figure(f"Speculation when {name}, of our plain decode", gains[name], 1.8)
    yield Figure("Speculation on free text", gains["free"], 0.97)

    (seconds, megabytes), (peer, _) = chats.start_ups(path, threads)
    yield Figure(
        f"First token in {seconds:.2f} s, of {PEER}", seconds / peer, 0.45, 0.3, less_is_better=True
    )
    yield Figure("  private memory then", megabytes, 50, None, "{:.0f} MB", less_is_better=True)

    busy = in_new_process(chats.share_when_busy, path)
    yield Figure("One of two cores busy, of idle", busy, 0.5, None, "{:.0%}")

    for name in (SMALL, "smollm2-360m-Q4_K_M"):
        ours, peer = in_new_process(arithmetic_errors, model_file(name), threads)
        yield Figure(f"KL from float32, {ours:.4f}, {name}", ours / peer, 1.1, less_is_better=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    add_common_flags(parser)
    args = parser.parse_args()

    speeds = measure_speeds(args)
    if args.chart:
        draw(speeds, [PREFILL, DECODE], args.chart)
    figures = [*peer_figures(speeds), *step_figures(args.threads), *chat_figures(args.threads)]
    print(f"\n{'':60}   {'floor':16}goal", *figures, sep="\n")


if __name__ == "__main__":
    main()
