"""What this machine can do at best, to set a profile against."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import perf_counter
from typing import NamedTuple

import numpy as np

from pyengine.native.kernels import multiply_idly, read_streams

READ_BYTES = 256 << 20  # several times any last-level cache of a small device
ROUNDS = 200_000
REPEATS = 5


class MachineLimits(NamedTuple):
    """Rates for each second. A multiply-add counts as two operations."""

    read_bytes: float
    int8_operations: float
    float32_operations: float


def machine_limits(threads: int) -> MachineLimits:
    """Measure them now, with this many threads. It takes about a second and 256 MB."""
    shares = np.array_split(np.ones(READ_BYTES, np.uint8), threads)
    return MachineLimits(
        max(_best_rate([partial(read_streams, each, n) for each in shares]) for n in (1, 2, 4, 8)),
        2 * _best_rate([partial(multiply_idly, False, ROUNDS)] * threads),
        2 * _best_rate([partial(multiply_idly, True, 8 * ROUNDS)] * threads),
    )


def _best_rate(jobs: Sequence[Callable[[], float]]) -> float:
    """The highest joint rate of jobs that run at once and return how much they did."""
    together = threading.Barrier(len(jobs))

    def timed(job: Callable[[], float]) -> tuple[float, float, float]:
        together.wait()
        return perf_counter(), job(), perf_counter()

    with ThreadPoolExecutor(len(jobs)) as pool:
        runs = [zip(*pool.map(timed, jobs), strict=True) for _ in range(REPEATS)]
    return float(max(sum(work) / (max(ends) - min(starts)) for starts, work, ends in runs))
