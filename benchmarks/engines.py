"""Times pyengine and its peers on the same work, in turn, each in a process of its own.

Separate processes matter: OpenMP stops spinning when one process has more threads than cores.
"""

import asyncio
import json
import math
import random
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

OURS = "pyengine"
PEER = "llama-cpp-python"
IK = "ik_llama.cpp"
INTERFACES = ("call", "stream", "async", "command")
SAMPLING = {"top_k": 40, "top_p": 0.95, "min_p": 0.0}


class Work(NamedTuple):
    """With no `reply`, the prompt's prefill is timed; else the decoding that follows it."""

    prompt: int
    reply: int = 0

    def __str__(self) -> str:
        return f"decode after {self.prompt}" if self.reply else f"prefill {self.prompt}"

    def tokens(self) -> list[int]:
        return random.Random(self.prompt).choices(range(300, 20_000), k=self.prompt)


Timer = Callable[[Work], float]  # gives tokens per second


def pyengine_timer(path: Path, threads: int, interface: str) -> Timer:
    import pyengine

    model = pyengine.load(path, threads=threads)
    options: Any = SAMPLING | {"temperature": 0.8, "ignore_eos": True, "speculate": False}

    async def read_async(stream: pyengine.Stream) -> None:
        async for _ in stream:
            pass

    def speed(work: Work) -> float:
        # Decoding may reuse its prompt, which is not timed.
        settings = options | {"max_tokens": work.reply + 1, "cache": bool(work.reply)}
        prompt, started = work.tokens(), time.perf_counter()
        if interface == "call":
            reply = model.generate(prompt, **settings)
        else:
            stream = model.generate_stream(prompt, **settings)
            if interface == "async":
                loop.run_until_complete(read_async(stream))
            else:
                "".join(stream)
            reply = stream.reply
        seconds = time.perf_counter() - started
        if work.reply:
            return work.reply / (seconds - reply.timings.first_token_seconds)
        return work.prompt / seconds

    def command_speed(work: Work) -> float:
        """The command's own figures, with its output going to a pipe."""
        flags = ["--raw", "--ignore-eos", "--no-speculate", "--max-tokens", str(work.reply + 1)]
        command = [sys.executable, "-P", "-m", "pyengine", "run", "-m", path, *flags]
        done = subprocess.run(
            [*command, "--threads", str(threads)],
            input=model.detokenize(model.tokenize(" the" * work.prompt)[: work.prompt]).encode(),
            capture_output=True,
            check=True,
        )
        return float(re.findall(rb"([\d.]+) tokens/s", done.stderr)[bool(work.reply)])

    loop = asyncio.new_event_loop()
    return command_speed if interface == "command" else speed


def open_peer(path: Path, threads: int, **settings: Any) -> Any:
    from llama_cpp import Llama

    return Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False, **settings)


def peer_timer(path: Path, threads: int, context: int, flash_attention: bool) -> Timer:
    """Through `Llama.generate`, which is quicker than its `create_completion`."""
    model = open_peer(path, threads, n_ctx=context, flash_attn=flash_attention)

    def speed(work: Work) -> float:
        if not work.reply:
            model.reset()
        prompt = work.tokens()
        times = [time.perf_counter()]
        for token in model.generate(prompt, temp=0.8, **SAMPLING):
            model.detokenize([token])
            times.append(time.perf_counter())
            if len(times) == work.reply + 2:
                break
        return (work.reply or work.prompt) / (times[-1] - times[bool(work.reply)])

    return speed


def ik_timer(program: Path, path: Path, threads: int) -> Timer:
    """Through its llama-bench, with repacked weights. It neither samples nor detokenizes."""

    def speed(work: Work) -> float:
        sizes: list[object] = ["-p", work.prompt]
        if work.reply:
            sizes = ["-p", 0, "-gp", f"{work.prompt},{work.reply}"]
        flags = ["-m", path, "-t", threads, "-n", 0, *sizes, "-rtr", 1, "-fa", 1, "-r", 1]
        command = [*map(str, [program, *flags]), "-o", "json"]
        [result] = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        return float(result["avg_ts"])

    return speed


_timers: list[Timer] = []  # the one of this process


def _start(make: Callable[[], Timer]) -> None:
    _timers.append(make())


def _time(work: Work) -> float:
    return _timers[0](work)


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, get_context("spawn"))


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def side_by_side(
    path: Path,
    works: Sequence[Work],
    *,
    threads: int,
    rounds: int,
    interface: str = "call",
    ik_bench: Path | None = None,
) -> dict[Work, dict[str, float]]:
    """Each engine's median speed. The peer gets the better of flash attention on and off."""
    context = max(sum(work) for work in works) + 8
    entrants = [
        (OURS, partial(pyengine_timer, path, threads, interface)),
        (PEER, partial(peer_timer, path, threads, context, False)),
        (PEER, partial(peer_timer, path, threads, context, True)),
    ]
    if ik_bench:
        entrants.append((IK, partial(ik_timer, ik_bench, path, threads)))
    with ExitStack() as stack:
        processes = [stack.enter_context(new_process()) for _ in entrants]
        for process, (_, make) in zip(processes, entrants, strict=True):
            process.submit(_start, make).result()
            process.submit(_time, Work(min(context - 8, 16), 2)).result()  # pages the weights in
        results: dict[Work, dict[str, float]] = {work: {} for work in works}
        for work, best in results.items():
            runs = [[_timed(process, work) for process in processes] for _ in range(rounds)]
            for (name, _), speeds in zip(entrants, zip(*runs, strict=True), strict=True):
                best[name] = max(best.get(name, 0.0), statistics.median(speeds))
    return results


def _timed(process: ProcessPoolExecutor, work: Work) -> float:
    time.sleep(0.03)  # until the previous engine's threads have stopped spinning
    return process.submit(_time, work).result()


def geometric_mean(ratios: Iterable[float]) -> float:
    return math.exp(statistics.fmean(map(math.log, ratios)))
