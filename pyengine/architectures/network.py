"""A language model in one form, whatever its file: GGUF's keys and tensor names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pyengine.architectures import families
from pyengine.architectures.comparison import first_difference
from pyengine.architectures.decoder import Decoder, Forward
from pyengine.architectures.learned_positions import POSITION_TABLE
from pyengine.architectures.parameters import Ledger, LowRank, Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.tensors import (
    mapped,
    reordered,
    with_experts_apart,
    with_experts_stacked,
)
from pyengine.checkpoints import Tensor
from pyengine.errors import Error, UnsupportedModelError

POOLINGS = {0: None, 1: "mean", 2: "cls", 3: "last"}


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    """Made by `describe`, which has checked that the tensors fit the settings."""

    architecture: str
    metadata: Mapping[str, Any]
    tensors: Mapping[str, Tensor]
    hub_order: bool = False
    """Rows lie as on the hub. The forward pass allows for it, so that nothing need be copied."""
    assumed: frozenset[str] = frozenset()
    """The keys of `metadata` that are guesses."""
    adapter: Mapping[str, LowRank] = field(default_factory=dict)
    overridden: frozenset[str] = frozenset()
    promised: frozenset[str] = frozenset()
    """Tensors that a GGUF may lack, but that this model's config calls for."""
    spelling: Callable[[str], str] = str
    """Gives a tensor's name in the user's file, for errors."""

    @property
    def model(self) -> Decoder:
        """The family's reading of the settings."""
        return self._usual[0]

    @property
    def vocabulary_size(self) -> int:
        return self.model.vocabulary_size

    @property
    def width(self) -> int:
        return self.model.width

    @property
    def layers(self) -> int:
        return self.model.layers

    @property
    def context_length(self) -> int:
        """The default."""
        return self.model.context_length

    @property
    def longest_context(self) -> int:
        return self.model.longest_context

    @property
    def pooling(self) -> str | None:
        """How an embedding model makes one vector of many: "mean", "cls" or "last"."""
        return self.model.settings.choice("pooling_type", POOLINGS, 0)

    @cached_property
    def variant(self) -> str:
        """A digest of what, beside the weights and the context length, decides the results."""
        import hashlib

        stated = [item for item in self.model.settings.read.items() if item[1] is not None]
        digest = hashlib.sha256(repr([self.architecture, self.hub_order, stated]).encode())
        for name in sorted(self.tensors):
            if name.startswith("rope_"):  # these factors may come from a config.json
                digest.update(name.encode() + self.tensors[name].data.tobytes())
        for name, change in sorted(self.adapter.items()):
            digest.update(b"".join([name.encode(), change.down.data.data, change.up.data.data]))
        return digest.hexdigest()[:32]

    def forward(self, context_length: int | None = None) -> Forward:
        """The operations of a step. LongRoPE's regime depends on the context's length."""
        length = self.context_length if context_length is None else context_length
        if length > self.longest_context:
            raise ValueError(
                f"context_length is {length}, but this model's longest context is "
                f"{self.longest_context}. If its file understates that, say so with "
                f'overrides={{"context_length": {length}}}.'
            )
        long = length > self.context_length and self.model.rope.two_regimes
        return (self._trace(long=True) if long else self._usual)[1]

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Network:
        """The same network with these tensors in place of their namesakes."""
        return replace(self, tensors={**self.tensors, **tensors})

    def merged(self) -> Network:
        """With the adapter added into the weights that it changes, which become lazy floats."""

        def merge(name: str, change: LowRank) -> Tensor:
            return mapped(
                self.tensors[name], lambda w: w + change.up.floats() @ change.down.floats()
            )

        changed = {name: merge(name, change) for name, change in self.adapter.items()}
        return replace(self.with_tensors(changed), adapter={}) if changed else self

    def _for_saving(self) -> Network:
        """Other programs want as many learned positions as the context, which may be overridden."""
        merged, table = self.merged(), self.tensors.get(POSITION_TABLE)
        if table is None:
            return merged
        return merged.with_tensors({POSITION_TABLE: table[: self.model.trained_context]})

    def as_gguf(self) -> Network:
        """Merged, and with the tensors laid out as llama.cpp's converter lays them out."""
        merged = self._for_saving()
        if not self.hub_order:
            return merged
        order = self.model.gguf_order
        tensors = {name: reordered(each, order(name)) for name, each in merged.tensors.items()}
        tensors = with_experts_stacked(with_experts_apart(tensors))
        return replace(merged, tensors=tensors, hub_order=False, spelling=str)

    def as_hub(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A config.json, and the merged tensors under transformers' names."""
        hub, merged = families.find(self.architecture).Hub(), self._for_saving().tensors
        weights = {name: merged[name] for name in self._weight_names}
        tensors = {}
        for name, tensor in with_experts_apart(weights).items():
            if (hub_name := hub.hub_name(name)) == name:
                raise UnsupportedModelError(f"transformers has no place for {name}. Save a GGUF.")
            if not self.hub_order and (order := self.model.gguf_order(name)):
                tensor = reordered(tensor, order.inverse())
            tensors[hub_name] = hub.exported(tensor).renamed(hub_name)
        config = hub.config(self.model)
        self._confirm(config)
        return config, tensors

    def _confirm(self, config: Mapping[str, Any]) -> None:
        """Read a config back. Its model type may lack a setting that any GGUF can state."""
        kind = config["model_type"]
        hub = next(each for _, each in families.translations() if each.model_type == kind)()
        problem = f"transformers' {kind} cannot hold this model"
        try:
            keys, factors, promised = hub.translate(hub.read(config))
            metadata = {f"{self.architecture}.{key}": value for key, value in keys.items()}
            tensors = {name: self.tensors[name] for name in self._weight_names} | factors
            copy = replace(self, metadata=metadata, tensors=tensors, promised=promised)
            passes = [(self._usual, copy._usual)]
            if self.model.rope.two_regimes or copy.model.rope.two_regimes:
                passes.append((self._trace(long=True), copy._trace(long=True)))
        except Error as error:
            raise UnsupportedModelError(f"{problem}. Save a GGUF. ({error})") from None
        for (_, ours), (_, theirs) in passes:
            if subject := first_difference(ours.logits, theirs.logits):
                raise UnsupportedModelError(f"{problem}'s {subject}. Save a GGUF.")

    @property
    def _weight_names(self) -> list[str]:
        """Of the tensors in use, less rope's factors, which a config has."""
        used = self.model.weights.ledger.used
        return [name for name in self.tensors if name in used and not name.startswith("rope_")]

    @cached_property
    def _usual(self) -> tuple[Decoder, Forward]:
        return self._trace(long=False)

    def _trace(self, *, long: bool) -> tuple[Decoder, Forward]:
        settings = Settings(self.metadata, f"{self.architecture}.", self.overridden)
        ledger = Ledger(self.tensors, self.adapter, set(self.promised), self.spelling)
        family = families.find(self.architecture)
        model = family.Model(settings, Parameters(ledger), hub_order=self.hub_order, long=long)
        forward = model.forward()
        ledger.settle()
        return model, forward
