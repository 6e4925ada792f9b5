"""Opening a model's vision half for its first picture, so that text alone pays nothing for it."""

from __future__ import annotations

import threading
from functools import partial
from typing import TYPE_CHECKING

from pyengine.runtime.calls.budget import LEAST_CONTEXT, megabytes
from pyengine.runtime.calls.gateway import Gateway
from pyengine.runtime.calls.inputs import Inputs
from pyengine.runtime.engine import engine
from pyengine.runtime.info import ModelInfo
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.state import state_bytes

if TYPE_CHECKING:
    from pyengine.runtime.calls.pictures import Sight


class Seeing:
    """Any number of threads may use it."""

    def __init__(self, model: Blueprint, inputs: Inputs, gateway: Gateway, *, strict: bool) -> None:
        """`strict` means a memory_limit."""
        self._model = model
        self._tokenizer = inputs.tokenizer
        self._reserve = _Reserve(gateway, inputs.info, strict=strict)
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


class _Reserve:
    """The memory of pictures. What the largest so far has needed stays set aside."""

    def __init__(self, gateway: Gateway, info: ModelInfo, *, strict: bool) -> None:
        self._gateway = gateway
        self._info = info
        self._strict = strict
        self._taken = 0

    def __call__(self, size: int, tokens: int) -> None:
        if self._strict and size > self._taken:
            engine.call(partial(self._take_from_kv_cache, size, tokens))
        elif size > self._info.memory_budget:
            raise MemoryError(
                f"This picture takes {megabytes(size)}, and this device can spare "
                f"{megabytes(self._info.memory_budget)}. Give a smaller one, with detail 'low'."
            )

    def _take_from_kv_cache(self, size: int, tokens: int) -> None:
        scheduler = self._gateway.scheduler
        runner = scheduler.runner
        more = max(0, size - self._taken)
        length = min(tokens + LEAST_CONTEXT, self._info.context_length)
        missing = more + state_bytes(runner.layout, length, runner.rows) - scheduler.pool.limit
        if missing > 0:
            raise MemoryError(
                f"This picture takes {megabytes(size)}, for which memory_limit leaves no room. "
                f"Raise it by at least {megabytes(missing + 5e5)}, or give a smaller picture, "
                "with detail 'low'."
            )
        scheduler.pool.shrink(more)
        self._taken += more
