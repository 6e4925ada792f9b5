"""Adapters, from PEFT folders and GGUF files. They are held in memory, beside the model."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from numbers import Real
from os import PathLike

import numpy as np

from pyengine.architectures.layers.embeddings import HEAD, TOKEN_TABLE
from pyengine.architectures.layers.experts import ONE_EXPERT, with_experts_apart
from pyengine.architectures.network import Network
from pyengine.architectures.peft import Changes, read_peft, require_factors
from pyengine.architectures.scope import LowRank, listing
from pyengine.architectures.settings import Settings
from pyengine.architectures.tensors import Order, mapped, reordered
from pyengine.checkpoints import Checkpoint, Source, Tensor, open_adapter
from pyengine.checkpoints.tensor import quietly
from pyengine.errors import ModelFileError
from pyengine.native.graph import Floats

GGUF_FACTOR = re.compile(r"(?P<target>.+)\.lora_[ab]")


def adapted(network: Network, lora: Source | tuple[Source, float]) -> Network:
    """With a scale of s, each weight goes that share of the way to its adapted value."""
    source, scale = _source_and_scale(lora)
    with open_adapter(source) as adapter, quietly():
        from_peft = adapter.dialect != "gguf"
        changes = (read_peft if from_peft else _read_gguf)(adapter, network)
        if changes.faults or not (changes.low_rank or changes.whole):
            raise _foreign(adapter, f"{listing(changes.faults) or 'It holds no tensors'}.")

        def order(name: str) -> Order | None:
            """From the adapter's order of rows to the network's."""
            found = network.gguf_order(name) if from_peft != network.hub_order else None
            return found if from_peft or not found else found.inverse()

        tensors = _tensors_to_change(network, {*changes.low_rank, *changes.whole})
        for name, tensor in changes.whole.items():
            tensors[name] = _blended(tensors.get(name), reordered(tensor, order(name)), scale)
        low_rank = {
            name: _scaled(_in_order(change, order(name)), scale)
            for name, change in changes.low_rank.items()
        }
        adapter.verify()  # or the copies could hold parts of two files
    if HEAD in tensors and tensors[HEAD].shape != tensors[TOKEN_TABLE].shape:
        raise _foreign(adapter, "It resizes only one of the embeddings and the head.")
    digest = _digest(low_rank, [tensors[name] for name in changes.whole])
    result = replace(network, tensors=tensors, adapter=low_rank, adapter_digest=digest)
    if idle := sorted(low_rank.keys() - result.model.ledger.adapted):
        names = listing([network.spelling(name) for name in idle])
        raise _foreign(adapter, f"These cannot be adapted: {names}.")
    return result


def merged(network: Network) -> Network:
    """With the adapter added into the weights that it changes, which become lazy floats."""
    if not network.adapter:
        return network
    tensors = dict(network.tensors)
    for name, change in network.adapter.items():
        tensors[name] = mapped(tensors[name], change.added_to)
    return replace(network, tensors=tensors, adapter={})


def _source_and_scale(lora: object) -> tuple[Source, float]:
    match lora:
        case str() | PathLike():
            return lora, 1.0
        case [str() | PathLike() as source, Real() as scale]:  # also a list, as JSON gives
            if not math.isfinite(scale):
                raise ValueError(f"The scale of `lora` must be a finite number, not {scale!r}.")
            return source, float(scale)
    raise ValueError(
        f"`lora` must be one adapter, or an adapter and its scale, not {lora!r}. "
        "For several adapters, merge all but the last into the model with `convert`."
    )


def _tensors_to_change(network: Network, names: set[str]) -> dict[str, Tensor]:
    """The network's tensors, with none of `names` a part of another or tied to another."""
    tensors = dict(network.tensors)
    if any(map(ONE_EXPERT.fullmatch, names)):
        tensors = with_experts_apart(tensors)
    if names & {TOKEN_TABLE, HEAD} and network.has_head:
        tensors.setdefault(HEAD, tensors[TOKEN_TABLE].renamed(HEAD))
    return tensors


def _blended(old: Tensor | None, new: Tensor, scale: float) -> Tensor:
    """A copy, since the adapter's file is closed. Rows of added tokens have no old value."""
    if scale == 1:
        data = new.data.copy()
        return Tensor(new.name, new.dtype, new.shape, lambda: data)
    values = new.floats().copy()
    before = np.zeros_like(values) if old is None else old.floats()[: len(values)]
    values[: len(before)] = before + np.float32(scale) * (values[: len(before)] - before)
    return Tensor.from_array(new.name, values)


def _in_order(change: LowRank, order: Order | None) -> LowRank:
    if order is None:
        return change
    down, up, gain = change
    if order.axis:
        return LowRank(down[:, order.sources], up, gain)
    return LowRank(down, up[order.sources], None if gain is None else gain[order.sources])


def _scaled(change: LowRank, scale: float) -> LowRank:
    """Copies the factors. For DoRA, W + s(g(W + UD) - W) is g'(W + (s g / g')UD)."""
    down, up, gain = change
    share = np.float32(scale)
    if gain is None:
        return LowRank(down.copy(), up * share)
    partial_gain = 1 + share * (gain - 1)
    factor = np.nan_to_num(share * gain / partial_gain)
    if len(gain) == len(up):  # a gain for each row
        return LowRank(down.copy(), up * factor, partial_gain)
    return LowRank(down * factor, up.copy(), partial_gain)


def _digest(low_rank: dict[str, LowRank], whole: list[Tensor]) -> str:
    import hashlib

    digest = hashlib.sha256(repr([*low_rank, *whole]).encode())
    for change in low_rank.values():
        for array in change:
            digest.update(b"" if array is None else array.tobytes())
    for tensor in whole:
        digest.update(tensor.data.data)
    return digest.hexdigest()


def _read_gguf(adapter: Checkpoint, network: Network) -> Changes:
    stated = Settings(adapter.metadata)
    if stated.get("adapter.type") != "lora":
        raise ModelFileError(f"{adapter.name} is not a LoRA adapter.")
    if (architecture := stated.get("general.architecture")) != network.architecture:
        raise _foreign(adapter, f"It is for {architecture}, not {network.architecture}.")
    stated.refuse({"adapter.alora.invocation_tokens": []})
    alpha = stated.number("adapter.lora.alpha", 0)

    changes = Changes({}, {}, [])
    matrices = with_experts_apart(_tensors_to_change(network, {HEAD}))
    targets = set()
    for name, tensor in adapter.tensors.items():
        if found := GGUF_FACTOR.fullmatch(name):
            targets.add(found["target"])
        elif "_norm" in name and name in matrices and matrices[name].shape == tensor.shape:
            changes.whole[name] = tensor
        else:
            changes.faults.append(f"{name} is none of the model's tensors")
    for target in sorted(targets):
        try:
            for name, down, up in _gguf_factors(adapter, target):
                require_factors(matrices[name], down, up)
                changes.low_rank[name] = LowRank(down, up * np.float32(alpha / len(down) or 1))
        except (KeyError, ValueError):
            changes.faults.append(f"the factors of {target} fit none of the model's projections")
    return changes


def _gguf_factors(adapter: Checkpoint, target: str) -> list[tuple[str, Floats, Floats]]:
    """The name, down and up of each matrix in `target`, which may be a stack of experts."""
    a = adapter.tensors[f"{target}.lora_a"].floats()
    b = adapter.tensors[f"{target}.lora_b"].floats()
    if target == TOKEN_TABLE:  # its a has a row for each token
        return [(target, b.T, a)]
    if "_exps" in target and a.ndim == b.ndim == 3:
        pairs = enumerate(zip(a, b, strict=True))
        return [(target.replace("_exps", f".{i}"), down, up) for i, (down, up) in pairs]
    return [(target, a, b)]


def _foreign(adapter: Checkpoint, reason: str) -> ModelFileError:
    return ModelFileError(
        f"The adapter {adapter.name} does not fit this model. {reason} "
        "Load it with the model that it was trained on."
    )
