"""A language model in one form, whatever its file: GGUF's keys and tensor names."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from pyengine.architectures import families
from pyengine.architectures.family import Family, Forward
from pyengine.architectures.layers import embeddings
from pyengine.architectures.layers.pooled import Head, pooled_head
from pyengine.architectures.layers.rope import Context
from pyengine.architectures.scope import LowRank, Scope, TensorLedger
from pyengine.architectures.settings import MAX_POSITIONS, Settings
from pyengine.architectures.tensors import Order
from pyengine.architectures.usage import USUAL_LENGTH, Usage, read_usage
from pyengine.checkpoints import Tensor
from pyengine.errors import UnsupportedModelError
from pyengine.native.plan import PACKED_ROWS

DECODER_ROWS = 128


class Trace(NamedTuple):
    """One run of a family's forward pass, which builds its operations."""

    model: Scope  # knows which settings and tensors were read
    context: Context
    forward: Forward
    head: Head | None
    usage: Usage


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
    adapter_digest: str = ""
    """Also of the tensors that the adapter replaced."""
    overridden: frozenset[str] = frozenset()
    promised: frozenset[str] = frozenset()
    """Tensors that a GGUF may lack, but that this model's config calls for."""
    spelling: Callable[[str], str] = str
    """Gives a tensor's name in the user's file, for errors."""

    @cached_property
    def family(self) -> Family:
        return families.find(self.architecture)

    @property
    def model(self) -> Scope:
        return self._usual.model

    @property
    def vocabulary_size(self) -> int:
        return embeddings.vocabulary_size(self.model)

    @property
    def width(self) -> int:
        return self._usual.forward.hidden.width

    @property
    def layers(self) -> int:
        return len(self._usual.forward.residuals)

    @property
    def context_length(self) -> int:
        """The default."""
        return self._usual.context.default

    @property
    def longest_context(self) -> int:
        return self._usual.context.longest

    @property
    def has_head(self) -> bool:
        return self._usual.forward.logits is not None

    def require_head(self) -> None:
        if self.has_head:
            return
        if self.usage.kind == "reranker":
            raise UnsupportedModelError(
                "This model is a reranker: it scores how well documents answer a query, so only "
                "`rerank` works. To generate text, load a chat model."
            )
        if self.family.bidirectional:
            raise UnsupportedModelError(
                "This model is an embedder: it turns texts into vectors for search, so only "
                "`embed` works. To generate text, load a chat model."
            )
        raise UnsupportedModelError(
            "This model was saved without a language-model head (lm_head.weight), as embedding "
            "and reward models are. It cannot predict tokens, so only `embed` works. To "
            "generate text, load a model that has its head."
        )

    @property
    def pooling(self) -> str | None:
        """How an embedding model makes one vector of many: "mean", "cls" or "last"."""
        return self.usage.pooling

    @property
    def usage(self) -> Usage:
        return self._usual.usage

    @property
    def pooled_head(self) -> Head | None:
        return self._usual.head

    def step_rows(self, context_length: int) -> int:
        """The most tokens in a step, which for an encoder must hold a whole text."""
        return max(context_length, PACKED_ROWS) if self.family.bidirectional else DECODER_ROWS

    @cached_property
    def variant(self) -> str:
        """A digest of what, beside the weights and the context length, decides the results."""
        import hashlib

        stated = [item for item in self.model.settings.read.items() if item[1] is not None]
        digest = hashlib.sha256(repr([self.architecture, self.hub_order, stated]).encode())
        for name in sorted(self.tensors):
            if name.startswith("rope_"):  # these factors may come from a config.json
                digest.update(name.encode() + self.tensors[name].data.tobytes())
        digest.update(self.adapter_digest.encode())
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
        if length > self.context_length and self._usual.context.long_rope:
            return self._trace(long_rope=True).forward
        return self._usual.forward

    def with_tensors(self, tensors: Mapping[str, Tensor]) -> Network:
        """The same network with these tensors in place of their namesakes."""
        return replace(self, tensors={**self.tensors, **tensors})

    def gguf_order(self, name: str) -> Order | None:
        """How GGUF rearranges the hub's tensor of this name, if it does."""
        return self.family.model_types[0].order(self.model, name)

    @cached_property
    def _usual(self) -> Trace:
        return self._trace(long_rope=False)

    def _trace(self, *, long_rope: bool) -> Trace:
        family = self.family
        settings = Settings(
            self.metadata, f"{self.architecture}.", self.overridden, family.defaults
        )
        ledger = TensorLedger(self.tensors, self.adapter, set(self.promised), self.spelling)
        model = Scope(settings, ledger, self.hub_order, long_rope)
        context = family.context(model)
        if family.bidirectional:
            usual = settings.count(USUAL_LENGTH, context.default, most=MAX_POSITIONS)
            context = context._replace(default=min(usual, context.default))
        model = replace(model, longest_context=context.longest)
        forward = family.forward(model)
        head = pooled_head(model, family.classifier)
        ledger.settle()
        has_head = forward.logits is not None
        usage = read_usage(model, bidirectional=family.bidirectional, has_head=has_head)
        return Trace(model, context, forward, head, usage)
