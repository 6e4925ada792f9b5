"""What one row of the table times."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from benchmarks.breadth.bench import Bench

TRANSFORMERS = "transformers"

Call = Callable[[Bench, Any], object]


@dataclass(frozen=True)
class Case:
    """`make` turns a size into an input, which is new for each call and is not timed."""

    name: str
    sizes: Mapping[str, Any]  # by their labels, the smallest first
    calls: Mapping[str, Call]  # by engine
    make: Callable[[Bench, Any, Random], object] = lambda bench, size, random: size


def counted(unit: str, *counts: int) -> dict[str, int]:
    return {f"{count:,} {unit}{'s' * (count != 1)}": count for count in counts}


def named(*sizes: str) -> dict[str, str]:
    return {size: size for size in sizes}
