"""A vector for each text, pooled from the model's last hidden states."""

from collections.abc import Iterable, Sized
from typing import Literal, TypeAlias, get_args

import numpy as np

from pyengine.errors import UnsupportedModelError
from pyengine.native.graph import Floats
from pyengine.runtime.feed import Feed, Feeder, Task
from pyengine.tasks.scoring import Text, tokens_of

# The first token of a causal model has seen none of the text, so pooling by it is not offered.
Pooling: TypeAlias = Literal["mean", "last"]
POOLINGS = get_args(Pooling)


def chosen_pooling(given: str | None, declared: str | None) -> str:
    if given not in (None, *POOLINGS):
        raise ValueError(f"pooling must be 'mean' or 'last', not {given!r:.60}")
    pooling = given or declared or "mean"
    if pooling not in POOLINGS:
        raise UnsupportedModelError(
            f"the model declares {pooling!r:.60} pooling; pass pooling='mean' or 'last'"
        )
    return pooling


def embed(feeder: Feeder, texts: str | Iterable[Text], pooling: str, dimensions: int) -> Floats:
    """Rows of unit length, one a text; a lone string gives a lone vector."""

    def new_vector() -> Floats:
        return np.empty(dimensions, np.float32)

    if isinstance(texts, str):
        feeder.inputs.refuse_far_too_long([texts])
        feeds, finish = _task(feeder, texts, pooling, new_vector())
        feeder.run(feeds)
        return finish()
    if not isinstance(texts, Sized):
        listed = feeder.run_each(texts, lambda text: _task(feeder, text, pooling, new_vector()))
        return np.array(listed, np.float32).reshape(-1, dimensions)
    # Filled in place, since stacking the vectors would take their memory twice.
    vectors = np.empty((len(texts), dimensions), np.float32)
    rows = iter(vectors)
    feeder.run_each(texts, lambda text: _task(feeder, text, pooling, next(rows)))
    return vectors


def _task(feeder: Feeder, text: Text, pooling: str, vector: Floats) -> Task[Floats]:
    """Fills `vector` from as many dimensions as it has."""
    tokens = tokens_of(feeder.inputs.tokenizer, text)
    if not tokens:
        raise ValueError("The input is empty, so there is nothing to embed.")
    total = np.zeros(len(vector), np.float64)

    def receive(position: int, rows: Floats) -> None:
        for row in rows:  # one by one, so that the sum does not depend on the chunks
            np.add(total, row[: len(total)], out=total)

    def finish() -> Floats:
        vector[:] = total / max(np.sqrt(np.square(total).sum()), 1e-30)
        return vector

    wanted = len(tokens) if pooling == "mean" else 1
    return [Feed(tokens, wanted, receive, "hidden", cache=False)], finish
