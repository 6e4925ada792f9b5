"""What a family's module provides."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pyengine.architectures.layers import norms, pooled, rope
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType
from pyengine.native.graph import Value


class Forward(NamedTuple):
    hidden: Value  # after the final norm
    logits: Value | None  # None for a model with no head
    residuals: list[Value]  # after each block

    @property
    def output(self) -> Value:
        """The last value that the model computes."""
        return self.logits or self.hidden


class Family(NamedTuple):
    """One architecture of GGUF."""

    forward: Callable[[Scope], Forward]
    model_types: Sequence[ModelType]
    """Its forms on the hub. A model is saved as the first that can hold it."""
    defaults: Mapping[str, Any] = {}
    """For keys that a GGUF may lack. A function among them is called with the other settings."""
    context: Callable[[Scope], rope.Context] = rope.context
    eps_key: str = norms.RMS_EPS
    """What the override `norm_eps` sets."""
    bidirectional: bool = False
    """It is an encoder, which takes each text whole and predicts no tokens."""
    classifier: pooled.Classifier = lambda x, model: x
    """A reranker's layers between its pooled vector and the matrix that gives the score."""
