"""Opening a model's vision half for its first picture, so that text alone pays nothing for it."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING

from pyengine.runtime.calls.admission import Calls
from pyengine.runtime.calls.budget import LEAST_CONTEXT, megabytes
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.state import state_bytes
from pyengine.text import Tokenizer

if TYPE_CHECKING:
    from pyengine.runtime.calls.pictures import Sight


class Seeing:
    """Any number of threads may use it."""

    def __init__(
        self, model: Blueprint, tokenizer: Tokenizer, calls: Calls, *, strict: bool
    ) -> None:
        """`strict` means a memory_limit."""
        self._model = model
        self._tokenizer = tokenizer
        self._reserve = partial(_reserve, calls, model.context_length) if strict else None
        self._lock = threading.Lock()
        self._sight: Sight | None = None

    def sight(self) -> Sight:
        with self._lock:
            if self._sight is None:
                model = self._model
                tower = model.tower.require()

                from pyengine.runtime.calls.pictures import Sight
                from pyengine.runtime.loading.eye import Eye

                eye = Eye(*tower, model.quantize, model.threads, self._reserve)
                self._sight = Sight(eye, self._tokenizer, model.network.vocabulary_size)
            return self._sight


def _reserve(calls: Calls, context_length: int, size: int, tokens: int) -> None:
    """On the engine thread. Pictures get their memory at the expense of the KV cache."""
    scheduler = calls.scheduler
    length = min(tokens + LEAST_CONTEXT, context_length)
    needed = size + state_bytes(scheduler.runner.layout, length, scheduler.runner.rows)
    if needed > scheduler.pool.limit:
        raise MemoryError(
            f"This picture takes {megabytes(size)} more, for which memory_limit leaves no room. "
            f"Raise it by at least {megabytes(needed - scheduler.pool.limit + 5e5)}, or give a "
            "smaller picture with detail 'low'."
        )
    scheduler.pool.shrink(size)
