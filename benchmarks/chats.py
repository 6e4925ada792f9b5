"""Speculation, contention and start-up, on real prompts. Linux only.

The texts come from Python's own documentation and library.
"""

import colorsys
import inspect
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import pyengine

TOPICS = ["rivers", "bread", "chess", "the moon", "bicycles", "bees", "glass", "maps"]
ESSAYS = [f"Write a long essay about {topic}." for topic in TOPICS]
PROSE = " ".join(topics["objects"].split()[:110])
QUOTE = f"Repeat the following text word for word.\n\n{PROSE}"
EDIT = (
    "Rename the variable maxc to largest, and print the whole function.\n\n"
    f"```python\n{inspect.getsource(colorsys.rgb_to_hsv)}```"
)

# Each loads the file with a context of 4,096 and makes one token of a short prompt.
OUR_START = """
import pyengine
model = pyengine.load(path, context_length=4096, threads=threads)
model.generate("Why is the sky blue?", max_tokens=1)
"""
PEER_START = """
import llama_cpp
model = llama_cpp.Llama(
    path, n_ctx=4096, n_threads=threads, n_threads_batch=threads, verbose=False, flash_attn={}
)
model("Why is the sky blue?", max_tokens=1)
"""
PRINT_PRIVATE_KILOBYTES = """
print(open("/proc/self/status").read().split("RssAnon:")[1].split()[0], flush=True)
"""


def decode_speed(model: pyengine.Model, prompt: str, *, speculate: bool, seed: int = 0) -> float:
    temperature = 0.8 if prompt in ESSAYS else 0  # greedy essays would repeat themselves
    reply = model.chat(
        prompt, max_tokens=128, seed=seed, temperature=temperature, speculate=speculate
    )
    return reply.timings.decode_tokens_per_second


def speculation_gains(path: Path, threads: int) -> dict[str, float]:
    with pyengine.load(path, threads=threads) as model:
        return {
            name: statistics.median(
                decode_speed(model, prompt, speculate=True, seed=seed)
                / decode_speed(model, prompt, speculate=False, seed=seed)
                for seed, prompt in enumerate(prompts)
            )
            for name, prompts in [
                ("quoting", [QUOTE] * 3),
                ("editing", [EDIT] * 3),
                ("free", ESSAYS),
            ]
        }


def share_when_busy(path: Path) -> float:
    """Decode speed on two cores while another program spins on one, of that when idle."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    with pyengine.load(path, threads=2) as model:

        def speed() -> float:
            return statistics.median(decode_speed(model, e, speculate=False) for e in ESSAYS[:5])

        idle = speed()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                return speed() / idle
            finally:
                rival.kill()


def start_ups(path: Path, threads: int) -> list[tuple[float, float]]:
    """Seconds to the first token and private megabytes then: ours, and the peer's better."""

    def start(program: str) -> tuple[float, float]:
        code = f"path, threads = {str(path)!r}, {threads}{program}{PRINT_PRIVATE_KILOBYTES}"
        started = time.perf_counter()
        with subprocess.Popen([sys.executable, "-P", "-c", code], stdout=subprocess.PIPE) as child:
            assert child.stdout
            kilobytes = int(child.stdout.readline())
            return time.perf_counter() - started, kilobytes * 1024 / 1e6

    programs = [OUR_START, PEER_START.format(False), PEER_START.format(True)]
    rounds = [[start(program) for program in programs] for _ in range(5)]
    ours, *peers = (sorted(runs)[len(runs) // 2] for runs in zip(*rounds, strict=True))
    return [ours, min(peers)]
