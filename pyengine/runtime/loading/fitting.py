"""Fitting a model into its memory_limit, or else into the device."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import replace

from pyengine.native import PAGE_TOKENS
from pyengine.runtime.calls.budget import LEAST_CONTEXT, megabytes
from pyengine.runtime.info import MemoryEstimate, ModelInfo
from pyengine.runtime.loading.blueprint import Blueprint
from pyengine.runtime.loading.device import device_budget
from pyengine.runtime.loading.memory import combined, parse_size
from pyengine.runtime.loading.settings import LoadSettings

# The system drops mapped weights and reads them again, so a model larger than the device still
# runs, slowly. The KV cache cannot be dropped, and then gets this share of the budget.
_LEAST_STATE_SHARE = 1 / 3


class Fit:
    """How a model and its draft share a budget.

    A memory_limit is strict: it shortens a default context, or refuses the model. The device's
    budget does neither, and only bounds the KV cache.
    """

    def __init__(self, model: Blueprint, draft: Blueprint | None, settings: LoadSettings) -> None:
        self._model = model
        self._draft = draft
        limit = settings.get("memory_limit")
        self.strict = limit is not None
        self._budget = device_budget() if limit is None else parse_size("memory_limit", limit)
        self._reserved = parse_size("reserved_memory", settings.get("reserved_memory") or 0)
        self._least = settings.get("context_length") or min(model.context_length, LEAST_CONTEXT)
        self._fitting = self._fitting_context()
        self._fits = self._fitting >= self._least
        self._length = max(self._fitting, self._least) if self.strict else model.context_length

    def check(self) -> None:
        if self._fits or not self.strict:
            return
        memory = self._needs(self._least)
        raise ValueError(
            f"memory_limit is {megabytes(self._budget)}, but a context of {self._least} tokens "
            f"needs {megabytes(memory.total)}: {megabytes(memory.weights)} of weights, "
            f"{megabytes(memory.state)} of state and {megabytes(memory.scratch + memory.overhead)} "
            "to run. Raise the limit, or use smaller weights, a shorter context or kv_type='Q8_0'."
        )

    def info(self) -> ModelInfo:
        info = self._model.info(self._length, self._needs(self._length))
        notes = list(info.notes)
        device = f"The {megabytes(self._budget)} that this device can spare"
        if not self.strict and self._fitting == 0:
            notes.append(f"{device} do not hold the model, so expect it to be slow.")
        elif not self.strict and self._fitting < self._length:
            notes.append(f"{device} hold a context of {self._fitting} tokens beside the weights.")
        return replace(
            info,
            notes=notes,
            memory_budget=self._budget,
            fitting_context=self._fitting,
            fits=self._fits,
        )

    def state_limits(self) -> tuple[int, int]:
        """The bytes for the model's state, and for its draft's."""
        length = self._length if self.strict else self._fitting or self._shortest()
        memory = self._needs(length)
        room = self._budget - memory.total + memory.state
        drafts = self._draft.memory(length).state if self._draft else 0
        if not self.strict:
            room = max(room, memory.state, int(_LEAST_STATE_SHARE * self._budget))
            drafts = drafts * room // max(1, memory.state)  # an encoder has no state
        return room - drafts, drafts

    def _needs(self, length: int) -> MemoryEstimate:
        memory = self._model.memory(length)
        if self._draft:
            memory = combined(memory, self._draft.memory(length))
        reserved = self._reserved
        return replace(memory, overhead=memory.overhead + reserved, total=memory.total + reserved)

    def _shortest(self) -> int:
        return min(self._model.context_length, LEAST_CONTEXT)

    def _fitting_context(self) -> int:
        """The longest context that one sequence can fill, or 0."""
        longest = self._model.context_length
        if self._needs(longest).total <= self._budget:
            return longest
        lengths = range(self._shortest(), longest, PAGE_TOKENS)
        count = bisect_right(lengths, self._budget, key=lambda length: self._needs(length).total)
        return lengths[count - 1] if count else 0
