"""all-MiniLM-L6-v2 beside ONNX Runtime: passages, one query, and a new process's first vector.

python benchmarks/encoders.py [--threads N] [--rounds N] [--passages N]

Tokenizing is included. It needs onnxruntime, and sentence-transformers' model from the hub.
"""

import argparse
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
QUERY = "How much memory does a long context take?"
REFERENCE = "ONNX Runtime float32"
BATCH_SIZES = (1, 8, 32)

Embed = Callable[..., Any]


def with_pyengine(path: str, threads: int) -> Embed:
    import pyengine

    return pyengine.load(path, threads=threads).embed


def with_onnx_runtime(path: str, threads: int) -> Embed:
    """Texts are sorted by length, so that batches hold little padding."""
    import numpy as np
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(path, options)
    tokenizer = tokenizers.Tokenizer.from_file(str(Path(path).parents[1] / "tokenizer.json"))
    tokenizer.no_truncation()
    tokenizer.no_padding()

    def embed(texts: list[str], batch_size: int = 1) -> Any:
        encoded = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order = sorted(range(len(texts)), key=lambda index: len(encoded[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        for start in range(0, len(texts), batch_size):
            batch = order[start : start + batch_size]
            ids = np.zeros((len(batch), len(encoded[batch[-1]])), np.int64)
            for row, index in zip(ids, batch, strict=True):
                row[: len(encoded[index])] = encoded[index]
            mask = (ids > 0).astype(np.int64)
            feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            [hidden] = session.run(None, feeds)
            vectors[batch] = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def opened(path: str, threads: int) -> Embed:
    return (with_onnx_runtime if path.endswith(".onnx") else with_pyengine)(path, threads)


def model_paths() -> dict[str, str]:
    from huggingface_hub import hf_hub_download

    import pyengine

    hf_hub_download(ONNX_MODEL, "tokenizer.json")
    return {
        REFERENCE: hf_hub_download(ONNX_MODEL, "onnx/model.onnx"),
        "ONNX Runtime int8": hf_hub_download(ONNX_MODEL, "onnx/model_quantized.onnx"),
        "pyengine float32": str(pyengine.pull(MODEL)),
        "pyengine Q8_0": str(pyengine.pull(f"{MODEL}:Q8_0")),
    }


def passages(count: int) -> list[str]:
    """Of 20 to 200 tokens, evenly, from the prose of the docs."""
    import pyengine

    tokenizer = pyengine.load_tokenizer(MODEL)
    pages = sorted(Path(__file__).parents[1].glob("docs/*.md"))
    lines = [line for page in pages for line in page.read_text("utf-8").splitlines()]
    words = iter(10 * " ".join(line for line in lines if line[:1].isalpha()).split())
    lengths = random.Random(0)
    texts = []
    for _ in range(count):
        room = lengths.randint(20, 200) - 2
        taken = []
        while room > 0:
            taken.append(next(words))
            room -= len(tokenizer.encode(taken[-1], add_special=False))
        texts.append(" ".join(taken))
    return texts


def seconds(function: Callable[..., object], *arguments: object, **keywords: object) -> float:
    started = time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - started


def best_options(path: str, embed: Embed, texts: list[str]) -> dict[str, int]:
    if not path.endswith(".onnx"):
        return {}
    embed(texts[:8])
    return {"batch_size": min(BATCH_SIZES, key=lambda size: seconds(embed, texts, size))}


def compare(threads: int, rounds: int, count: int) -> None:
    paths = model_paths()
    texts = passages(count)
    engines = {name: opened(path, threads) for name, path in paths.items()}
    options = {name: best_options(paths[name], each, texts[:96]) for name, each in engines.items()}
    vectors = {name: each(texts, **options[name]) for name, each in engines.items()}
    measured: dict[str, list[tuple[float, float, float]]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, embed in engines.items():
            time.sleep(0.2)  # until the last engine's threads have stopped spinning
            command = [sys.executable, __file__, "--first", paths[name], "--threads", str(threads)]
            first = seconds(subprocess.run, command, check=True)
            rate = len(texts) / seconds(embed, texts, **options[name])
            query = statistics.median(seconds(embed, [QUERY]) for _ in range(50))
            measured[name].append((rate, query, first))
    print("| Engine | Texts/s | One query, ms | Least cosine | First vector, s |")
    print("|---|---|---|---|---|")
    for name, results in measured.items():
        rate, query, first = map(statistics.median, zip(*results, strict=True))
        cosine = (vectors[name] * vectors[REFERENCE]).sum(axis=1).min()
        print(f"| {name} | {rate:.0f} | {1000 * query:.2f} | {cosine:.4f} | {first:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--passages", type=int, default=200)
    parser.add_argument("--first", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.first:
        opened(args.first, args.threads)([QUERY])
    else:
        compare(args.threads, args.rounds, args.passages)


if __name__ == "__main__":
    main()
