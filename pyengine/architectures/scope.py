"""What a layer sees of a model: its settings, and tensors that are checked as they are taken."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from pyengine.architectures.settings import MAX_LAYERS, MAX_POSITIONS, Settings
from pyengine.architectures.tensors import computed
from pyengine.checkpoints import Tensor
from pyengine.errors import ModelFileError
from pyengine.native import ops
from pyengine.native.graph import Floats, Value

# A file that is wrong throughout gets a short error, and cannot make us fill memory with stand-ins.
MAX_NAMED = 40

T = TypeVar("T")


class LowRank(NamedTuple):
    """An adapter's change to one matrix W, which becomes gain * (W + up @ down)."""

    down: Floats
    up: Floats
    gain: Floats | None = None  # DoRA's: a column for a projection, a row for a table

    def added_to(self, weights: Floats) -> Floats:
        changed = weights + self.up @ self.down
        return changed if self.gain is None else self.gain * changed


class TensorLedger:
    """Hands out tensors. A faulty one gets a stand-in, so that `settle` can name them all."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        adapter: Mapping[str, LowRank],
        promised: set[str],  # tensors that count as present, so that their absence is a fault
        spelling: Callable[[str], str],  # a tensor's name in the user's file
    ) -> None:
        self.tensors = tensors
        self.adapter = adapter
        self.promised = promised
        self.spelling = spelling
        self.used: set[str] = set()
        self.skipped: set[str] = set()
        self.adapted: set[str] = set()
        self.missing: list[str] = []
        self.misshapen: list[str] = []

    def take(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self.tensors.get(name)
        known = name in self.used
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

    def change(self, name: str) -> LowRank | None:
        """The adapter's change to a matrix, which the caller must apply."""
        if name in self.adapter:
            self.adapted.add(name)
        return self.adapter.get(name)

    def settle(self) -> None:
        unused = sorted(self.tensors.keys() - self.used - self.skipped)
        if self.missing or self.misshapen or unused:
            raise self._error([*map(self.spelling, unused)])

    def _error(self, unused: list[str], remark: str = "") -> ModelFileError:
        kinds = {"Missing": self.missing, "Misshapen": self.misshapen, "Unused": unused}
        faults = " ".join(f"{kind}: {listing(names)}." for kind, names in kinds.items() if names)
        cause = "damaged, or a variant" if self.missing or self.misshapen else "a variant"
        return ModelFileError(
            f"The model's tensors do not fit its architecture. {faults}{remark} "
            f"The file is {cause} that pyengine does not support."
        )


@dataclass(frozen=True, eq=False)
class Scope:
    """A whole model, or one of its blocks. Keys and tensors go by their GGUF names."""

    settings: Settings
    ledger: TensorLedger
    hub_order: bool = False
    """Rows lie as on the hub. Layers allow for it, so that nothing need be copied."""
    long_rope: bool = False
    """The context calls for LongRoPE's long factors."""
    bidirectional: bool = False
    """Each token attends to those after it as well."""
    precise: bool = False
    """Every product is, as `ops.linear` means it."""
    longest_context: int = MAX_POSITIONS
    prefix: str = ""
    index: int = 0
    """Of the block."""
    model: Scope | None = None
    """What a block is part of."""
    memo: dict[object, Any] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.settings.count("embedding_length")

    def block(self, index: int) -> Scope:
        return replace(self, prefix=f"{self.prefix}blk.{index}.", index=index, model=self)

    def blocks(self) -> list[Scope]:
        """Those of the forward pass. The file's last blocks may be there only to draft tokens."""
        stored = self.settings.count("block_count", most=MAX_LAYERS)
        running = stored - self.settings.count("nextn_predict_layers", 0, most=stored - 1)
        for index in range(running, stored):
            self.skip(f"blk.{index}.")
        return [self.block(index) for index in range(running)]

    def shared(self, make: Callable[[Scope], T]) -> T:
        """`make` of the whole model, computed once for all its blocks."""
        if make not in self.memo:
            self.memo[make] = make(self.model or self)
        return cast(T, self.memo[make])

    def count(self, key: str, default: int | None = None, *, least: int = 1) -> int:
        """An integer setting that may differ from block to block."""
        return self.settings.count_in_block(key, self.index, default, least)

    def flags(self, key: str, period: int, *, first: bool = False) -> list[bool]:
        """A flag for each block, stated as a list or as the period of `periodic`."""
        blocks = self.settings.count("block_count", most=MAX_LAYERS)
        return self.settings.pattern(key, blocks, period, first=first)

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
        weights = self.ledger.take(key, (rows, x.width))
        precise = precise or self.precise
        if not (change := self.ledger.change(key)):
            bias = self.floats(f"{name}.bias", rows) if self.has(f"{name}.bias") else None
            return ops.linear(x, weights, bias, precise=precise)
        y = ops.linear(x, weights, precise=precise)
        narrow = ops.linear(x, factor(key, change.down))
        return self.biased(_with_gain(y + ops.linear(narrow, factor(key, change.up)), change), name)

    def embed(self, name: str, rows: int, width: int, by: ops.TableKey = "token") -> Value:
        """A row of a table, plus the adapter's share."""
        key = self.prefix + name
        y = ops.embed(self.ledger.take(key, (rows, width)), by=by)
        if change := self.ledger.change(key):
            narrow = ops.embed(factor(key, change.up), by=by)
            y = _with_gain(y + ops.linear(narrow, factor(key, change.down.T)), change)
        return y

    def biased(self, x: Value, name: str) -> Value:
        return x + self.floats(f"{name}.bias", x.width) if self.has(f"{name}.bias") else x


def factor(target: str, values: Floats) -> Tensor:
    """One of an adapter's factors, as weights."""
    return Tensor.from_array(f"{target}.lora", values)


def _with_gain(y: Value, change: LowRank) -> Value:
    return y if change.gain is None else y * change.gain.ravel()


def listing(names: Sequence[str]) -> str:
    rest = f"; and {len(names) - MAX_NAMED} more" if len(names) > MAX_NAMED else ""
    return "; ".join(names[:MAX_NAMED]) + rest
