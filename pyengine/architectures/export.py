"""A network laid out as other programs expect it: llama.cpp's GGUF, or transformers' folder."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pyengine.architectures.comparison import first_difference
from pyengine.architectures.layers.embeddings import HAS_HEAD, POSITION_TABLE
from pyengine.architectures.layers.experts import with_experts_apart, with_experts_stacked
from pyengine.architectures.lora import merged
from pyengine.architectures.network import Network
from pyengine.architectures.tensors import reordered
from pyengine.architectures.translation import ModelType
from pyengine.checkpoints import Tensor
from pyengine.errors import Error, UnsupportedModelError


def as_gguf(network: Network) -> Network:
    """With its adapter merged, and its tensors as llama.cpp's converter lays them out."""
    network = _standalone(network)
    tensors = dict(network.tensors)
    if network.hub_order:
        tensors = {
            name: reordered(each, network.gguf_order(name)) for name, each in tensors.items()
        }
        tensors = with_experts_apart(tensors)
    return replace(network, tensors=with_experts_stacked(tensors), hub_order=False, spelling=str)


def as_hub(network: Network) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A config.json, and the merged tensors under transformers' names."""
    if network.family.bidirectional or network.pooled_head:
        raise UnsupportedModelError("Encoders, dense layers and scorers are saved only as GGUF.")
    network = _standalone(network)
    model_type, config = _hub_config(network)
    weights = with_experts_apart(_weights(network))
    if model_type.fused_experts:
        weights = with_experts_stacked(weights, fused=True)
    tensors = {}
    for name, tensor in weights.items():
        if (hub_name := model_type.hub_name(name)) == name:
            raise UnsupportedModelError(f"transformers has no place for {name}. Save a GGUF.")
        if not network.hub_order and (order := network.gguf_order(name)):
            tensor = reordered(tensor, order.inverse())
        tensors[hub_name] = model_type.exported(tensor).renamed(hub_name)
    return config, tensors


def _standalone(network: Network) -> Network:
    """Other programs want as many learned positions as the context, which may be overridden."""
    network = merged(network)
    if (table := network.tensors.get(POSITION_TABLE)) is None:
        return network
    return network.with_tensors({POSITION_TABLE: table[: network.longest_context]})


def _weights(network: Network) -> dict[str, Tensor]:
    """The tensors in use, less rope's factors, which a config has."""
    used = network.model.ledger.used
    return {
        name: tensor
        for name, tensor in network.tensors.items()
        if name in used and not name.startswith("rope_")
    }


def _hub_config(network: Network) -> tuple[ModelType, dict[str, Any]]:
    """The first of the family's model types that can state all of this network's settings."""
    problems = []
    for model_type in network.family.model_types:
        try:
            config = model_type.config(network.model)
            difference = _difference(network, model_type, config)
        except Error as error:
            problems.append(f"transformers' {model_type.name} cannot hold this model: {error}")
            continue
        if difference is None:
            return model_type, config
        problems.append(f"transformers' {model_type.name} cannot hold this model's {difference}.")
    raise UnsupportedModelError(f"{' '.join(problems)} Save a GGUF.")


def _difference(network: Network, model_type: ModelType, config: Mapping[str, Any]) -> str | None:
    """Read a config back, and say in what its forward pass differs."""
    keys, factors, promised = model_type.translate(model_type.read(config))
    keys[HAS_HEAD] = network.has_head
    metadata = {f"{network.architecture}.{key}": value for key, value in keys.items()}
    copy = replace(
        network, metadata=metadata, tensors=_weights(network) | factors, promised=promised
    )
    # LongRoPE has other factors for long contexts.
    for length in network.context_length, min(network.longest_context, copy.longest_context):
        if subject := first_difference(network.forward(length).output, copy.forward(length).output):
            return subject
    return None
