"""One vector for a text: its hidden rows pooled, then taken through the model's head."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyengine.architectures import Network
from pyengine.errors import ModelFileError
from pyengine.native import Executor, Plan, Segment, all_finite
from pyengine.native.graph import Floats
from pyengine.runtime.feed import NOT_FINITE, Feed

Doubles: TypeAlias = NDArray[np.float64]


class Pooler:
    """For the texts of one call, on its thread."""

    def __init__(self, network: Network, pooling: str) -> None:
        self._pooling = pooling
        self._bidirectional = network.family.bidirectional
        self._width = network.width
        self._head = None
        if head := network.pooled_head:
            self._head = Executor(Plan([head.output], inputs=[head.pooled], rows=1), threads=1)

    def task(
        self, tokens: Sequence[int], *, skipped: int = 0, token_types: Sequence[int] = ()
    ) -> tuple[Feed, Callable[[], Doubles]]:
        """A feed, and what gives its vector afterwards. The mean leaves out `skipped` tokens."""
        total = np.zeros(self._width, np.float64)
        pooled = {
            "mean": range(min(skipped, len(tokens) - 1), len(tokens)),
            "cls": range(1),
            "last": range(len(tokens) - 1, len(tokens)),
        }[self._pooling]

        def receive(position: int, rows: Floats) -> None:
            if self._bidirectional:  # all at once, from the first token
                np.add.reduce(rows[pooled.start :], dtype=np.float64, out=total)
            else:
                for row in rows:  # one by one, so that the sum does not depend on the chunks
                    np.add(total, row, out=total)

        def vector() -> Doubles:
            return self._through_head(total / len(pooled))

        wanted = pooled.stop if self._bidirectional else len(pooled)
        return Feed(tokens, wanted, receive, "hidden", False, token_types=token_types), vector

    def _through_head(self, vector: Doubles) -> Doubles:
        if self._head is None:
            return vector
        [rows] = self._head.step([Segment([0], 0, 1)], [vector[None].astype(np.float32)])
        if not all_finite(rows):
            raise ModelFileError(NOT_FINITE)
        return np.array(rows[0], np.float64)
