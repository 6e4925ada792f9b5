"""What a step of a few tokens costs, beside the memory limit of the same moment.

python -m benchmarks.steps MODEL.gguf ...
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

import pyengine

TOKENS = (1, 2, 4, 8)
ROUNDS = 3
STEPS = 24
# Against a slow step of one token, any other would look cheap.
LEAST_SHARE_OF_LIMIT = 0.75


class Costs(NamedTuple):
    seconds: dict[int, float]  # of a step, by its number of tokens
    reading_seconds: float  # of a loop that only reads as many bytes as a step does
    weight_bytes: int

    @property
    def share_of_limit(self) -> float:
        return self.reading_seconds / self.seconds[1]

    def in_single_steps(self, tokens: int) -> float:
        single = min(self.seconds[1], self.reading_seconds / LEAST_SHARE_OF_LIMIT)
        return self.seconds[tokens] / single

    def __str__(self) -> str:
        steps = "  ".join(f"{n}: {seconds * 1e3:5.1f} ms" for n, seconds in self.seconds.items())
        limit = self.weight_bytes / self.reading_seconds / 1e9
        return f"{steps}  {self.share_of_limit:.0%} of {limit:.0f} GB/s"


def step_seconds(model: pyengine.Model, tokens: int) -> float:
    """Each of several replies adds a token to the step. Sampling and detokenizing count."""
    prompts = [[300 + index] for index in range(tokens)]
    replies = model.generate_batch(
        prompts, max_tokens=STEPS + 1, ignore_eos=True, speculate=False, cache=False
    )
    return replies[-1].timings.decode_seconds / STEPS


def measure(path: Path, threads: int) -> Costs:
    """The round of median decode speed, since the limit can change from one round to the next."""
    with pyengine.load(path, threads=threads) as model:
        step_seconds(model, 1)  # pages the weights in
        size = sum(phase.weight_bytes for phase in model.profile())
        rounds = []
        for _ in range(ROUNDS):
            reading_seconds = size / pyengine.machine_limits(threads).read_bytes
            seconds = {tokens: step_seconds(model, tokens) for tokens in TOKENS}
            rounds.append(Costs(seconds, reading_seconds, size))
    median = statistics.median_low(each.share_of_limit for each in rounds)
    return next(each for each in rounds if each.share_of_limit == median)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    args = parser.parse_args()
    for path in args.models:
        print(f"{path.stem:28}{measure(path, args.threads)}", flush=True)


if __name__ == "__main__":
    main()
