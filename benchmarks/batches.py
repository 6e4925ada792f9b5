"""Large batches: their peak memory under a limit, and the wait of a chat behind them. Linux only.

python -m benchmarks.batches MODEL.gguf [--items N] [--memory-limit SIZE] [--only CALL ...]
"""

import argparse
import re
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import pyengine
from benchmarks.engines import in_new_process
from pyengine.runtime.runner import Runner

SECONDS_BETWEEN_CHATS = 2
SCHEMA = {"type": "object", "properties": {"even": {"type": "boolean"}}, "required": ["even"]}
CALLS: dict[str, Callable[[pyengine.Model, list[str]], Sized]] = {
    "generate_batch": lambda model, texts: model.generate_batch(texts, max_tokens=1),
    "chat_batch": lambda model, texts: model.chat_batch(texts, max_tokens=1),
    "schema": lambda model, texts: model.chat_batch(texts, max_tokens=1, schema=SCHEMA),
    "embed": lambda model, texts: model.embed(texts),
    "classify": lambda model, texts: model.classify(texts, ["odd", "even"]),
}


class Outcome(NamedTuple):
    limit: int
    peak: int
    waits: list[int]  # the steps from each chat's call to its first token


def measure(path: Path, call: str, items: int, memory_limit: str, threads: int) -> Outcome:
    steps = 0
    step = Runner.step

    def counted(*arguments: Any) -> Any:
        nonlocal steps
        steps += 1
        return step(*arguments)

    texts = [str(number) for number in range(items)]
    waits = []
    with (
        patch.object(Runner, "step", counted),
        pyengine.load(path, threads=threads, memory_limit=memory_limit) as model,
        ThreadPoolExecutor(1) as pool,
    ):
        batch = pool.submit(CALLS[call], model, texts)
        while not wait([batch], SECONDS_BETWEEN_CHATS).done:
            stream = model.chat_stream("Hello!", max_tokens=1, cache=False)
            before = steps
            _ = stream.reply
            waits.append(steps - before)
        if len(batch.result()) != items:
            raise RuntimeError(f"{call} lost items")
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return Outcome(model.info.memory_budget, 1024 * int(kilobytes), waits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--memory-limit", default="300MB")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CALLS, default=list(CALLS))
    args = parser.parse_args()
    print("| Call | Limit, MB | Peak, MB | Chats behind it | Most steps to a first token |")
    print("|---|---|---|---|---|")
    within = True
    for call in args.only:
        limit, peak, waits = in_new_process(
            measure, args.model, call, args.items, args.memory_limit, args.threads
        )
        within &= peak <= limit
        cells = [
            call,
            f"{limit / 1e6:.0f}",
            f"{peak / 1e6:.0f}",
            len(waits),
            max(waits, default=""),
        ]
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if not within:
        raise SystemExit("A call went past its memory limit.")


if __name__ == "__main__":
    main()
