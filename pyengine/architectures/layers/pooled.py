"""What follows pooling: an embedder's dense layers, or a reranker's classifier."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from pyengine.architectures.scope import Scope
from pyengine.native import ops
from pyengine.native.graph import Kernel, Operation, Value

SCORER = "cls.output.weight"
LABELS = "classifier.output_labels"
YES_AND_NO = ["yes", "no"]
DENSE_LAYERS = ("dense_2", "dense_3")
DENSE_ACTIVATIONS: Mapping[str, ops.Activation | None] = {
    "identity": None,
    "tanh": "tanh",
    "gelu": "gelu",
    "sigmoid": "sigmoid",
    "silu": "silu",
}

Classifier: TypeAlias = Callable[[Value, Scope], Value]


class Head(NamedTuple):
    """A graph of its own, which runs once for each text."""

    pooled: Value
    output: Value


def judges(model: Scope) -> bool:
    return model.settings.texts(LABELS) == YES_AND_NO


def has_scorer(model: Scope) -> bool:
    """A classifier of several labels gives no one score, unless they are yes and no."""
    return model.has(SCORER) and model.rows(SCORER) <= (2 if judges(model) else 1)


def pooled_head(model: Scope, classifier: Classifier) -> Head | None:
    """`classifier` is what the family puts before the matrix that gives the score."""
    x = pooled = Operation(Kernel.INPUT, (), model.width).result
    if has_scorer(model):
        return Head(pooled, project(classifier(x, model), model, "cls.output"))
    model.skip("cls.")
    for name in DENSE_LAYERS:
        if model.has(f"{name}.weight"):
            x = project(x, model, name)
            activation = model.settings.choice(f"{name}_activation", DENSE_ACTIVATIONS, "identity")
            x = ops.activate(x, activation) if activation else x
    return None if x is pooled else Head(pooled, x)


def project(x: Value, model: Scope, name: str) -> Value:
    """No later layer averages out an error here, so quantized weights get precise inputs."""
    return model.linear(x, name, model.rows(f"{name}.weight"), precise=True)
