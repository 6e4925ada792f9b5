"""Prefix reuse, the memory estimate and the small cache's error. Linux only.

python -m benchmarks.runtime MODEL.gguf [--only PART ...]
"""

import argparse
import re
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import pyengine
from benchmarks.engines import in_new_process

THREADS = 2


def report(what: str, figure: str, target: str = "") -> None:
    print(f"{what:58}{figure:>10}   {target}", flush=True)


def document(model: pyengine.Model, tokens: int) -> str:
    return model.detokenize(model.tokenize(" ".join(topics["types"].split()))[:tokens])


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
    everything = (prefixes, memory, cache_type)
    parts = {part.__name__: part for part in everything}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    arguments = parser.parse_args()
    for name in arguments.only:
        parts[name](arguments.model)


if __name__ == "__main__":
    main()
