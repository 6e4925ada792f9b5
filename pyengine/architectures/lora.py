"""Low-rank adapters, from PEFT folders and GGUF files. They are small, and are read into memory."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Real
from typing import TypeAlias

import numpy as np

from pyengine.architectures.network import Network
from pyengine.architectures.scope import LowRank, listing
from pyengine.architectures.settings import Settings
from pyengine.architectures.tensors import mapped, reordered
from pyengine.architectures.translation import is_irrelevant
from pyengine.checkpoints import Checkpoint, Source, Tensor, open_checkpoint
from pyengine.checkpoints.tensor import quietly
from pyengine.errors import ModelFileError

LoraSource: TypeAlias = Source | tuple[Source, float]

GGUF_FACTOR = re.compile(r"(?P<target>.+)\.lora_(?P<factor>[ab])")
PEFT_FACTOR = re.compile(r"(?:base_model\.)?(?P<target>.+)\.lora_(?P<factor>[AB])\.weight")
PEFT_REFUSED: Mapping[str, list[object]] = {
    "alora_invocation_tokens": [],
    "alpha_pattern": [{}],
    "arrow_config": [],
    "layer_replication": [],
    "use_dora": [False],
    "use_qalora": [False],
}
# The other initialisations, such as PiSSA's, change the base weights too.
PLAIN_STARTS = [True, False, "gaussian", "eva", "orthogonal"]

# Of an adapter: the model's tensor for each of its targets, and its own scale for each rank.
Reading: TypeAlias = tuple[Callable[[str], str | None], Callable[[int], float]]


def load_adapter(lora: LoraSource, network: Network) -> dict[str, LowRank]:
    """The changes to the network's matrices, in the network's own order of rows."""
    source, scale = lora if isinstance(lora, tuple) and len(lora) == 2 else (lora, 1.0)
    if not isinstance(scale, Real) or not math.isfinite(scale):
        raise ValueError(f"The scale of `lora` must be a finite number, not {scale!r}.")
    with open_checkpoint(source) as adapter:
        from_peft = adapter.dialect != "gguf"
        target_name, own_scale = (_read_peft if from_peft else _read_gguf)(adapter, network)
        pairs = _pairs(adapter, PEFT_FACTOR if from_peft else GGUF_FACTOR, target_name, network)
        changes = {}
        for name, (down, up) in pairs.items():
            if from_peft != network.hub_order and (order := network.gguf_order(name)):
                order = order if from_peft else order.inverse()
                down, up = (
                    (reordered(down, order), up) if order.axis else (down, reordered(up, order))
                )
            strength = np.float32(scale * own_scale(down.shape[0]))
            with quietly():
                changes[name] = LowRank(
                    Tensor.from_array(f"{name}.lora_a", down.floats().copy()),
                    Tensor.from_array(f"{name}.lora_b", up.floats() * strength),
                )
    return changes


def merged(network: Network) -> Network:
    """With the adapter added into the weights that it changes, which become lazy floats."""

    def merge(name: str, change: LowRank) -> Tensor:
        return mapped(
            network.tensors[name], lambda w: w + change.up.floats() @ change.down.floats()
        )

    changed = {name: merge(name, change) for name, change in network.adapter.items()}
    return replace(network.with_tensors(changed), adapter={}) if changed else network


def _read_gguf(adapter: Checkpoint, network: Network) -> Reading:
    stated = Settings(adapter.metadata)
    if stated.get("adapter.type") != "lora":
        raise ModelFileError(f"{adapter.name} is not a LoRA adapter.")
    if (architecture := stated.get("general.architecture")) != network.architecture:
        raise _foreign(adapter, f"It is for {architecture}, not {network.architecture}.")
    stated.refuse({"adapter.alora.invocation_tokens": []})
    alpha = stated.number("adapter.lora.alpha", 0)
    return str, lambda rank: alpha / rank or 1.0


def _read_peft(adapter: Checkpoint, network: Network) -> Reading:
    config = Settings(adapter.read_json("adapter_config.json"))
    if not config.values:
        raise ModelFileError(f"{adapter.name} is no LoRA adapter: it has no adapter_config.json.")
    config.refuse({"peft_type": ["LORA"], "init_lora_weights": PLAIN_STARTS, **PEFT_REFUSED})
    alpha, power = config.number("lora_alpha", 8), 0.5 if config.flag("use_rslora", False) else 1
    hub = network.family.model_types[0]
    return lambda target: hub.gguf_name(f"{target}.weight"), lambda rank: alpha / rank**power


def _pairs(
    adapter: Checkpoint,
    pattern: re.Pattern[str],
    target_name: Callable[[str], str | None],
    network: Network,
) -> dict[str, LowRank]:
    """Each target's two factors. Whatever else the adapter holds is named in one error."""
    factors: dict[str, dict[str, Tensor]] = {}
    faults = []
    for name, tensor in adapter.tensors.items():
        match = pattern.fullmatch(name)
        target = target_name(match["target"]) if match else None
        if match and target in network.model.ledger.adaptable:
            factors.setdefault(target, {})[match["factor"].lower()] = tensor
        elif not (match and is_irrelevant(match["target"])):
            faults.append(f"{name} adapts none of the model's projections")
    for target, found in factors.items():
        shapes = [found[factor].shape if factor in found else () for factor in "ab"]
        (rows, columns), rank = network.tensors[target].shape, next(iter(shapes[0]), 0)
        if not rank or shapes != [(rank, columns), (rows, rank)]:
            faults.append(f"{network.spelling(target)} is {(rows, columns)}, its factors {shapes}")
    if faults or not factors:
        raise _foreign(adapter, f"{listing(faults) or 'It holds no tensors'}.")
    return {target: LowRank(found["a"], found["b"]) for target, found in factors.items()}


def _foreign(adapter: Checkpoint, reason: str) -> ModelFileError:
    return ModelFileError(
        f"The adapter {adapter.name} does not fit this model. {reason} "
        "Load it with the model that it was trained on."
    )
