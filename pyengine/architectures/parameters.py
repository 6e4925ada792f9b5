"""A forward pass's access to its tensors, which keeps account of what does not fit."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pyengine.architectures.tensors import computed
from pyengine.checkpoints import Tensor
from pyengine.errors import ModelFileError
from pyengine.native import ops
from pyengine.native.graph import Floats, Value

# A file that is wrong throughout gets a short error, and cannot make us fill memory with stand-ins.
MAX_NAMED = 40


class LowRank(NamedTuple):
    """An adapter's change to one matrix: up @ down."""

    down: Tensor
    up: Tensor


class Ledger:
    """Hands out tensors. A faulty one gets a stand-in, so that `settle` can name them all."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        adapter: Mapping[str, LowRank],
        promised: set[str],  # tensors that count as present, so that their absence is a fault
        spelling: Callable[[str], str],  # a tensor's name in the user's file
    ) -> None:
        self.tensors, self.adapter = tensors, adapter
        self.promised, self.spelling = promised, spelling
        self.used: set[str] = set()
        self.skipped: set[str] = set()
        self.adaptable: set[str] = set()
        self.missing: list[str] = []
        self.misshapen: list[str] = []

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor, known = self.tensors.get(name), name in self.used
        self.used.add(name)
        if tensor is not None and tensor.shape == shape:
            return tensor
        if tensor is None and not known:
            self.missing.append(self.spelling(name))
        elif tensor is not None and not known:
            self.misshapen.append(f"{self.spelling(name)} is {[*tensor.shape]}, not {[*shape]}")
        if len(self.missing) + len(self.misshapen) > MAX_NAMED:
            raise self._error([], " There may be more.")
        return computed(name, shape, lambda: np.ones(shape, np.float32))

    def settle(self) -> None:
        unused = sorted(self.tensors.keys() - self.used - self.skipped)
        if self.missing or self.misshapen or unused:
            raise self._error([*map(self.spelling, unused)])

    def _error(self, unused: list[str], remark: str = "") -> ModelFileError:
        kinds = {"Missing": self.missing, "Misshapen": self.misshapen, "Unused": unused}
        faults = " ".join(f"{kind}: {listing(names)}." for kind, names in kinds.items() if names)
        return ModelFileError(
            f"The model's tensors do not fit its architecture. {faults}{remark} "
            "The file is damaged, or a variant that pyengine does not support."
        )


class Parameters:
    """The tensors of the whole model, or of one layer, by their GGUF names."""

    def __init__(self, ledger: Ledger, prefix: str = "", index: int = 0) -> None:
        self.ledger, self.prefix, self.index = ledger, prefix, index

    def layer(self, index: int) -> Parameters:
        return Parameters(self.ledger, f"blk.{index}.", index)

    def has(self, name: str) -> bool:
        name = self.prefix + name
        return name in self.ledger.tensors or name in self.ledger.promised

    def promise(self, *names: str) -> None:
        self.ledger.promised.update(self.prefix + name for name in names)

    def skip(self, *prefixes: str) -> None:
        """Accept tensors that a file may hold, although they take no part in the result."""
        starts = tuple(self.prefix + prefix for prefix in prefixes)
        self.ledger.skipped.update(name for name in self.ledger.tensors if name.startswith(starts))

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.ledger.take(self.prefix + name, shape)

    def floats(self, name: str, *shape: int) -> Floats:
        return self.tensor(name, *shape).floats()

    def rows(self, name: str) -> int:
        """The length of a table that only the file knows."""
        tensor = self.ledger.tensors.get(self.prefix + name)
        return tensor.shape[0] if tensor is not None and tensor.shape and tensor.size else 1

    def linear(self, x: Value, name: str, rows: int, *, precise: bool = False) -> Value:
        """x times a matrix, plus the adapter's share and the bias where there is one."""
        key = f"{self.prefix}{name}.weight"
        y = ops.linear(x, self.ledger.take(key, (rows, x.width)), precise=precise)
        self.ledger.adaptable.add(key)
        if change := self.ledger.adapter.get(key):
            y = y + ops.linear(ops.linear(x, change.down), change.up)
        return self.biased(y, name)

    def biased(self, x: Value, name: str) -> Value:
        return x + self.floats(f"{name}.bias", x.width) if self.has(f"{name}.bias") else x

    def experts(self, role: str, count: int, rows: int, columns: int) -> list[Tensor]:
        """Each expert's matrix, whether the file holds them apart, stacked, or fused as well."""
        if self.has(f"ffn_{role}.0.weight"):
            return [self.tensor(f"ffn_{role}.{i}.weight", rows, columns) for i in range(count)]
        if role != "down" and self.has("ffn_gate_up_exps.weight"):
            fused = self.tensor("ffn_gate_up_exps.weight", count, 2 * rows, columns)
            half = slice(0, rows) if role == "gate" else slice(rows, 2 * rows)
            return [fused[i][half] for i in range(count)]
        stack = self.tensor(f"ffn_{role}_exps.weight", count, rows, columns)
        return [stack[i] for i in range(count)]


def listing(names: Sequence[str]) -> str:
    rest = f"; and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return "; ".join(names[:MAX_NAMED]) + rest
