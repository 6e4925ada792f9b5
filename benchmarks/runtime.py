"""Prefix reuse, speculation, batching, contention and memory, on real prompts. Linux only.

    python -m benchmarks.runtime MODEL.gguf [--only PART ...]

Use a 4-bit file of a chat model that can copy a text when it is asked to. The texts come from
Python's own documentation and library.
"""

import argparse
import colorsys
import inspect
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from pydoc_data.topics import topics
from typing import TypeVar

import pyengine

T = TypeVar("T")

THREADS = 2
REPEATS = 3
TOPICS = ["rivers", "bread", "chess", "the moon", "bicycles", "bees", "glass", "maps"]
ESSAYS = [f"Write a long essay about {topic}." for topic in TOPICS]
PROSE = " ".join(topics["objects"].split()[:110])
EDITS = {
    "quoting": f"Repeat the following text word for word.\n\n{PROSE}",
    "editing": "Rename the variable maxc to largest, and print the whole function.\n\n"
    f"```python\n{inspect.getsource(colorsys.rgb_to_hsv)}```",
}


def report(what: str, figure: str, target: str = "") -> None:
    print(f"{what:58}{figure:>10}   {target}", flush=True)


def in_new_process(function: Callable[..., T], *arguments: object) -> T:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def document(model: pyengine.Model, tokens: int) -> str:
    return model.detokenize(model.tokenize(" ".join(topics["types"].split()))[:tokens])


def decode_speed(model: pyengine.Model, prompt: str, *, speculate: bool, seed: int = 0) -> float:
    temperature = 0.8 if prompt in ESSAYS else 0  # greedy essays would repeat themselves
    reply = model.chat(
        prompt, max_tokens=128, seed=seed, temperature=temperature, speculate=speculate
    )
    return reply.timings.decode_tokens_per_second


def ask(path: Path, cache_dir: Path | None, questions: list[str]) -> list[pyengine.Reply]:
    with pyengine.load(path, threads=THREADS, cache_dir=cache_dir) as model:
        text = document(model, 2000)
        return [model.chat(f"{text}\n\n{question}", max_tokens=1) for question in questions]


def prefixes(path: Path) -> None:
    questions = ["Which types are immutable?", "What is a sequence?", "How are numbers stored?"]
    first, second = in_new_process(ask, path, None, questions[:2])
    with tempfile.TemporaryDirectory() as name:
        in_new_process(ask, path, Path(name), questions[:1])
        [restarted] = in_new_process(ask, path, Path(name), questions[2:])
        saved = sum(file.stat().st_size for file in Path(name).iterdir())
    for what, reply, target in [("", second, 20), (" after a restart", restarted, 10)]:
        gain = first.timings.first_token_seconds / reply.timings.first_token_seconds
        report(f"second question on 2,000 tokens{what}", f"{gain:.1f}x", f"at least {target}x")
    short, long = (pyengine.inspect(path, context_length=n).memory.state for n in (1024, 2048))
    key_value_bytes = (long - short) / 1024 * first.usage.prompt_tokens
    report("saved state, of the KV bytes", f"{saved / key_value_bytes:.2f}x", "at most 1.05x")


def speculation(path: Path) -> None:
    prompts = {name: [prompt] * REPEATS for name, prompt in EDITS.items()} | {"free text": ESSAYS}
    with pyengine.load(path, threads=THREADS) as model:
        for name, group in prompts.items():
            gain = statistics.median(
                decode_speed(model, prompt, speculate=True, seed=seed)
                / decode_speed(model, prompt, speculate=False, seed=seed)
                for seed, prompt in enumerate(group[:5])
            )
            target = "floor 1.4x, goal 1.8x" if name in EDITS else "floor 0.97x"
            report(f"speculation, {name}, of plain decode", f"{gain:.2f}x", target)


def peer_speed(path: Path, flash_attention: bool) -> float:
    from llama_cpp import Llama

    peer = Llama(
        str(path),
        n_threads=THREADS,
        n_threads_batch=THREADS,
        flash_attn=flash_attention,
        verbose=False,
    )
    speeds = []
    for prompt in ESSAYS[:REPEATS]:
        tokens = peer.generate(peer.tokenize(prompt.encode()))
        times = [time.perf_counter() for _ in zip(tokens, range(65), strict=False)]
        speeds.append((len(times) - 1) / (times[-1] - times[0]))
    return statistics.median(speeds)


def streams(path: Path) -> None:
    """Our figure includes the prefill of the eight prompts; the peer's is decoding alone."""
    peer = max(in_new_process(peer_speed, path, flash) for flash in (False, True))
    speeds = []
    with pyengine.load(path, threads=THREADS) as model:
        for seed in range(REPEATS):
            started = time.perf_counter()
            replies = model.chat_batch(ESSAYS, max_tokens=64, ignore_eos=True, seed=seed)
            tokens = sum(reply.usage.completion_tokens for reply in replies)
            speeds.append(tokens / (time.perf_counter() - started))
    ours = statistics.median(speeds)
    what = f"eight streams ({ours:.0f}/s), of the peer's one ({peer:.0f}/s)"
    report(what, f"{ours / peer:.2f}x", "floor 3x, goal 4.5x")


def speeds_idle_and_busy(path: Path) -> list[float]:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    with pyengine.load(path, threads=THREADS) as model:

        def speed() -> float:
            return statistics.median(
                decode_speed(model, essay, speculate=False) for essay in ESSAYS[:REPEATS]
            )

        idle = speed()
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                return [idle, speed()]
            finally:
                rival.kill()


def contention(path: Path) -> None:
    idle, busy = in_new_process(speeds_idle_and_busy, path)
    report("one of two cores busy, of idle", f"{busy / idle:.0%}", "floor 40%, goal 50%")


def peak_bytes(path: Path, context_length: int) -> int:
    with pyengine.load(path, threads=THREADS, context_length=context_length) as model:
        model.chat(document(model, context_length - 100), ignore_eos=True, seed=0)
    [kilobytes] = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)


def memory(path: Path) -> None:
    estimate = pyengine.inspect(path, context_length=1024).memory.total
    peak = in_new_process(peak_bytes, path, 1024)
    what = f"estimate ({estimate / 1e6:.0f} MB), of the peak ({peak / 1e6:.0f} MB)"
    report(what, f"{estimate / peak:.2f}x", "0.9x to 1.1x")


def cache_type(path: Path) -> None:
    with (
        pyengine.load(path, threads=THREADS) as exact,
        pyengine.load(path, threads=THREADS, kv_type="Q8_0") as small,
    ):
        score = small.score(document(exact, 1024), against=exact)
    report("mean KL of kv_type='Q8_0' from 'F16', 1,024 tokens", f"{score.kl:.2g}")


def main() -> None:
    everything = (prefixes, speculation, streams, contention, memory, cache_type)
    parts = {part.__name__: part for part in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments.model)


if __name__ == "__main__":
    main()
