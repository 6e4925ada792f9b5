"""Every speed target in one run, beside llama-cpp-python. It takes about eight minutes.

    python -m benchmarks.targets [--chart docs/speed.svg] [--llama-bench PROGRAM]

Model files are taken from $GGUF_MODELS (~/.cache/gguf-models), and made there if missing.
"""

import argparse
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import pyengine
from benchmarks import chats
from benchmarks.accuracy import arithmetic_errors
from benchmarks.chart import draw
from benchmarks.compare import add_common_flags, show
from benchmarks.engines import OURS, PEER, Work, geometric_mean, in_new_process, side_by_side
from benchmarks.shapes import FOLDER, shape_file

REPOSITORIES = {
    "smollm2-135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "olmo2-1b": "allenai/OLMo-2-0425-1B-Instruct",
}
SMALL, LARGE = "smollm2-360m-Q4_0", "llama-1b-shape-Q4_0"
FOUR_BIT = [SMALL, "smollm2-360m-Q4_K_M", LARGE, "llama-1b-shape-Q4_K_M", "olmo2-1b-Q4_K_M"]
EIGHT_BIT = ["smollm2-135m-Q8_0", "smollm2-360m-Q8_0", "llama-1b-shape-Q8_0"]
QUANTIZED = FOUR_BIT + EIGHT_BIT
FLOAT = ["smollm2-360m-F16", "smollm2-360m-BF16"]

PREFILL, DECODE, TURNS = Work(512), Work(1, 48), [Work(16), Work(64)]
LONG_PREFILL, DEEP_DECODE = Work(4096), Work(4096, 48)

Speeds = dict[str, dict[Work, dict[str, float]]]


class Figure(NamedTuple):
    """Less is better where the goal lies below the floor."""

    what: str
    value: float
    floor: float | None
    goal: float | None = None
    form: str = "{:.2f}x"

    def __str__(self) -> str:
        sign = -1 if self.floor and self.goal and self.goal < self.floor else 1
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
    paths = {name: model_file(name) for name in QUANTIZED + FLOAT}
    for name, path in paths.items():
        works = [PREFILL, DECODE, *(TURNS if name in QUANTIZED else ())]
        works += [LONG_PREFILL, DEEP_DECODE] if name == SMALL else []
        speeds[name] = side_by_side(
            path, works, threads=args.threads, rounds=args.rounds, llama_bench=args.llama_bench
        )
        for work, found in speeds[name].items():
            show(path, work, found)
    return speeds


def speed_figures(speeds: Speeds, threads: int) -> Iterator[Figure]:
    def ratios(names: Iterable[str], *works: Work) -> list[float]:
        return [speeds[n][w][OURS] / speeds[n][w][PEER] for n in names for w in works]

    def share(name: str, work: Work, field: str, limit: float) -> float:
        with pyengine.load(model_file(name)) as model:
            amount = sum(getattr(phase, field) for phase in model.profile())
        return float(speeds[name][work][OURS] * amount / limit)

    mean, limits = geometric_mean, pyengine.machine_limits(threads)
    print(f"\nLimits: {', '.join(f'{k} {v / 1e9:.0f} G/s' for k, v in limits._asdict().items())}")
    floats = mean(
        share(n, PREFILL, "prompt_multiplies", limits.float32_operations / 2) for n in FLOAT
    )
    memory = mean(share(n, DECODE, "weight_bytes", limits.read_bytes) for n in QUANTIZED)
    yield Figure("Prefill 512, 4-bit files, mean", mean(ratios(FOUR_BIT, PREFILL)), 2.3, 2.9)
    yield Figure("  the least", min(ratios(FOUR_BIT, PREFILL)), 1.8)
    yield Figure("Prefill 512, Q8_0, mean", mean(ratios(EIGHT_BIT, PREFILL)), 1.9, 2.3)
    for name in FLOAT:
        yield Figure(f"Prefill 512, {name.rpartition('-')[2]}", *ratios([name], PREFILL), 1.05)
    yield Figure("  both, of the float32 limit", floats, None, 0.85, "{:.0%}")
    yield Figure("Prefill 4,096", ratios([SMALL], LONG_PREFILL)[0], 2.1, 2.5)
    yield Figure("Prefill 16 and 64, quantized, mean", mean(ratios(QUANTIZED, *TURNS)), 1.7, 2.5)
    yield Figure("Decode, quantized, mean", mean(ratios(QUANTIZED, DECODE)), 1.65, 2.1)
    yield Figure("  the least", min(ratios(QUANTIZED, DECODE)), 1.35)
    yield Figure("  of the memory limit", memory, None, 0.9, "{:.0%}")
    yield Figure("Decode after 4,096", ratios([SMALL], DEEP_DECODE)[0], 2.3, 3.3)


def chat_figures(speeds: Speeds, threads: int) -> Iterator[Figure]:
    gains = in_new_process(chats.speculation_gains, model_file(SMALL), threads)
    for name in ("quoting", "editing"):
        yield Figure(f"Speculation when {name}, of our plain decode", gains[name], 1.4, 1.8)
    yield Figure("Speculation on free text", gains["free"], 0.97)

    batches = geometric_mean(
        in_new_process(chats.eight_streams, model_file(name), threads) / speeds[name][DECODE][PEER]
        for name in FOUR_BIT
    )
    yield Figure("Eight streams, 4-bit files, of the peer's one, mean", batches, 3, 4.5)

    for name in (SMALL, LARGE):
        (seconds, megabytes), (peer, _) = chats.start_ups(model_file(name), threads)
        yield Figure(f"First token in {seconds:.2f} s, {name}", seconds / peer, 0.5, 0.3)
        yield Figure("  private memory then", megabytes, 150, 90, "{:.0f} MB")

    busy = in_new_process(chats.share_when_busy, model_file(SMALL))
    yield Figure("One of two cores busy, of idle", busy, 0.4, 0.5, "{:.0%}")

    for name in (SMALL, "smollm2-360m-Q4_K_M", "smollm2-135m-Q8_0"):
        ours, peer = in_new_process(arithmetic_errors, model_file(name), threads)
        yield Figure(f"KL from float32, {ours:.4f}, {name}", ours / peer, 1.1, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chart", type=Path, help="an SVG or PNG file to draw")
    add_common_flags(parser)
    args = parser.parse_args()

    speeds = measure_speeds(args)
    if args.chart:
        draw(speeds, [PREFILL, DECODE], args.chart)
    figures = [*speed_figures(speeds, args.threads), *chat_figures(speeds, args.threads)]
    print(f"\n{'':60}   {'floor':16}goal", *figures, sep="\n")


if __name__ == "__main__":
    main()
