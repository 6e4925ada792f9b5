"""How far each engine's logits lie from a reference, as the mean KL divergence."""

import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

import pyengine
from benchmarks.engines import open_peer

WINDOW = 256  # tokens of each passage
PASSAGES = ("execmodel", "objects", "exceptions", "import", "function", "class", "naming", "try")

Logits = NDArray[np.float32]


def peer_logits(path: Path, tokens: int, threads: int) -> tuple[list[list[int]], Logits]:
    """Passages of Python's documentation, as token ids, and llama.cpp's logits for them."""
    model = open_peer(path, threads, n_ctx=WINDOW, logits_all=True)
    texts = [" ".join(topics[name].split()) for name in PASSAGES[: -(-tokens // WINDOW)]]
    passages, rows = [model.tokenize(text.encode())[:WINDOW] for text in texts], []
    for passage in passages:
        model.reset()
        model.eval(passage)
        rows.append(model.scores[: len(passage)].copy())
    return passages, np.concatenate(rows)


def divergence(reference: Logits, other: Logits) -> float:
    def normalized(logits: Logits) -> NDArray[np.float64]:
        shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
        return np.subtract(shifted, np.log(np.exp(shifted).sum(1, keepdims=True)))

    expected = normalized(reference)
    return float((np.exp(expected) * (expected - normalized(other))).sum(1).mean())


def arithmetic_errors(path: Path, threads: int, tokens: int = 1024) -> tuple[float, float]:
    """Ours and the peer's, against llama.cpp on the same weights widened to float32."""
    import llama_cpp

    _, theirs = peer_logits(path, tokens, threads)
    with tempfile.TemporaryDirectory() as folder:
        wide, options = Path(folder, "wide.gguf"), llama_cpp.llama_model_quantize_default_params()
        options.ftype, options.allow_requantize = llama_cpp.LLAMA_FTYPE_ALL_F32, True
        if llama_cpp.llama_model_quantize(bytes(path), bytes(wide), options):
            raise SystemExit(f"llama.cpp cannot widen {path} to float32.")
        passages, exact = peer_logits(wide, tokens, threads)
    with pyengine.load(path, threads=threads) as model:
        ours = np.concatenate([model.logits(passage) for passage in passages])
    return divergence(exact, ours), divergence(exact, theirs)
