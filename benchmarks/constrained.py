"""What a schema costs, what it saves against llama-cpp-python, and what scoring takes in memory.

python -m benchmarks.constrained MODEL.gguf
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import pyengine
from pyengine.sampling import Sampler, resolve_options

NOTES = [
    "Order 4417: 3 boxes of lemons for postcode 94110, Portland. It is urgent and already paid.",
    "We need 12 office chairs in Denver, 80202, under order 9052. No hurry; payment is pending.",
    "Order 1286 was refunded: 7 garden hoses that were to go to Austin, 73301. Not urgent.",
]
FIELDS = {
    "order_number": {"type": "integer"},
    "product_name": {"type": "string", "maxLength": 30},
    "quantity": {"type": "integer"},
    "city": {"type": "string", "maxLength": 30},
    "is_urgent": {"type": "boolean"},
    "payment_status": {"enum": ["paid", "pending", "refunded"]},
}
ORDER = {"type": "object", "properties": FIELDS, "required": list(FIELDS)}
# Nothing is forced inside a string, so this times the mask alone.
ESSAY = {"type": "string", "minLength": 2000}


def question(note: str) -> list[Any]:
    return [{"role": "user", "content": f"{note}\n\nGive {', '.join(FIELDS)} as JSON."}]


def seconds(work: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def decode_ratio(model: pyengine.Model, tokens: int, rounds: int) -> float:
    def speed(**options: Any) -> float:
        reply = model.chat("Tell a story.", max_tokens=tokens, seed=0, speculate=False, **options)
        return reply.timings.decode_tokens_per_second

    return statistics.median(speed(schema=ESSAY) / speed(ignore_eos=True) for _ in range(rounds))


def extraction_seconds(model: pyengine.Model, path: Path, rounds: int) -> tuple[float, float]:
    """Whole calls, with the prompt computed afresh on both sides and the grammar compiled."""
    from llama_cpp import Llama

    threads = model.info.threads
    peer: Any = Llama(str(path), n_threads=threads, n_threads_batch=threads, verbose=False)

    def ours(note: str) -> None:
        reply = model.chat(question(note), schema=ORDER, temperature=0, max_tokens=200, cache=False)
        json.loads(reply.text)

    def theirs(note: str) -> None:
        peer.reset()
        form = {"type": "json_object", "schema": ORDER}
        peer.create_chat_completion(
            question(note), response_format=form, temperature=0, max_tokens=200
        )

    def median(extract: Callable[[str], None]) -> float:
        extract(NOTES[0])
        return statistics.median(seconds(extract, note) for note in NOTES * rounds)

    return median(ours), median(theirs)


def sampler_microseconds(model: pyengine.Model, **options: Any) -> float:
    rows = model.logits(NOTES[0])
    sampler = Sampler(resolve_options(options), [0], rows.shape[1])
    return 1e6 * statistics.median(seconds(sampler.sample, row, []) for row in [*rows] * 10)


def scoring_megabytes(path: Path, tokens: int) -> float:
    """How far scoring lifts the peak of resident memory, less the keys and values."""

    def status(name: str) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().split(f"{name}:")[1].split()[0])

    with pyengine.load(path, context_length=tokens) as model:
        ids = np.resize(model.tokenize(" ".join(NOTES)), tokens)
        model.score(ids[:2].tolist())  # so that the weights are resident already
        before = status("VmRSS")
        model.score(ids.tolist())
        return (status("VmHWM") - before - model.info.memory.state) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    tokens, scored, rounds = (8, 128, 1) if arguments.quick else (128, 4096, 3)

    memory = scoring_megabytes(arguments.model, scored)  # first, while the peak is its own
    print(f"scoring {scored} tokens, beyond the KV cache: {memory:.0f} MB (target: under 100)")
    with pyengine.load(arguments.model) as model:
        print(f"sampler, defaults: {sampler_microseconds(model):.0f} us a token (target: 30)")
        print(f"sampler, top-p alone: {sampler_microseconds(model, top_k=0):.0f} us a token")
        ratio = decode_ratio(model, tokens, rounds)
        print(f"constrained decode: {ratio:.2f}x plain decode (target: 0.95x)")
        ours, theirs = extraction_seconds(model, arguments.model, rounds)
    print(f"extraction: {ours:.2f} s, llama-cpp-python {theirs:.2f} s", end=", ")
    print(f"{theirs / ours:.2f}x as soon (target: 2x)")


if __name__ == "__main__":
    main()
