"""A vector for each text, pooled from the model's last hidden states."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Floats
from pyengine.runtime.feed import Feed, named
from pyengine.runtime.loading.settings import check_count
from pyengine.tasks.scoring import Run, Text, tokens_of
from pyengine.text.tokenizer import Tokenizer

# The first token of a causal model has seen none of the text, so pooling by it is not offered.
POOLINGS = ("mean", "last")


def embed(
    run: Run,
    tokenizer: Tokenizer,
    texts: str | Sequence[Text],
    declared: str | None,
    width: int,
    pooling: str | None = None,
    dimensions: int | None = None,
) -> Floats:
    """Rows of unit length, one a text; a lone string gives a lone vector."""
    if pooling not in (None, *POOLINGS):
        raise ValueError(f"pooling must be 'mean' or 'last', not {pooling!r:.60}")
    pooling = pooling or declared or "mean"
    if pooling not in POOLINGS:
        raise UnsupportedModelError(
            f"the model declares {pooling!r:.60} pooling; pass pooling='mean' or 'last'"
        )
    check_count("dimensions", dimensions, width)
    width = dimensions or width
    many = named(texts)
    sums = np.zeros((len(many), width))
    feeds = []
    for total, (subject, text) in zip(sums, many, strict=True):
        tokens = tokens_of(tokenizer, text)
        if not tokens:
            raise ValueError(f"{subject} is empty, so there is nothing to embed")
        wanted = len(tokens) if pooling == "mean" else 1
        feeds.append(
            Feed(tokens, wanted, _adding_to(total), "hidden", cache=False, subject=subject)
        )
    run(feeds)
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    vectors: Floats = (sums / np.maximum(lengths, 1e-30)).astype(np.float32)
    return vectors.reshape(width) if isinstance(texts, str) else vectors


def _adding_to(total: NDArray[np.float64]) -> Callable[[int, Floats], None]:
    def receive(position: int, rows: Floats) -> None:
        for row in rows:  # one by one, so that the sum does not depend on the chunks
            np.add(total, row[: len(total)], out=total)

    return receive
