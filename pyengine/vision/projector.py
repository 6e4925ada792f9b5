"""A tower and its projector in one form, whatever their file: that of llama.cpp's mmproj."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyengine.architectures import Network
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_LAYERS, Settings, unsupported
from pyengine.architectures.translation import WRAPPING, Keys
from pyengine.checkpoints import Checkpoint, Tensor
from pyengine.errors import ModelFileError
from pyengine.vision import gemma3, qwen3vl, smolvlm, tower
from pyengine.vision.family import Family
from pyengine.vision.names import PROJECTOR_TYPES, is_tower_tensor

PREFIX = "clip.vision."
FAMILIES = {
    family.projector_type: family for family in (smolvlm.FAMILY, gemma3.FAMILY, qwen3vl.FAMILY)
}
_HALVES = {"image_mean": [0.5] * tower.CHANNELS, "image_std": [0.5] * tower.CHANNELS}


@dataclass(frozen=True, eq=False)
class Projector:
    family: Family
    keys: Mapping[str, Any]  # without PREFIX
    tensors: Mapping[str, Tensor]

    @cached_property
    def settings(self) -> Settings:
        stated = {PREFIX + key: value for key, value in self.keys.items()}
        return Settings(stated, PREFIX, defaults=_HALVES | self.family.defaults)

    @cached_property
    def graph(self) -> tower.Graph:
        ledger = tower.TowerLedger(self.tensors, {}, set(), str)
        graph = tower.graph(Scope(self.settings, ledger), self.family)
        ledger.settle()
        return graph

    @property
    def merge(self) -> int:
        return self.settings.count(self.family.merge_key)


def describe_projector(source: Checkpoint, network: Network) -> Projector:
    """The vision half that `source` holds for `network`, with all its tensors checked."""
    architecture = source.metadata.get("general.architecture")
    if source.dialect == "hub":
        projector = _from_hub(source, network.width)
    elif architecture == "clip":
        projector = _from_mmproj(source)
    elif architecture in PROJECTOR_TYPES and any(map(is_tower_tensor, source.tensors)):
        projector = _from_ollama(source, str(architecture), network.width)
    else:
        raise ModelFileError(f"{source.name} is no projector. Give the model's mmproj file.")
    family = projector.family
    widths = [row.width for row in projector.graph.rows]
    taps = network.model.settings.count("n_deepstack_layers", 0, most=MAX_LAYERS)
    fits = PROJECTOR_TYPES.get(network.architecture) == family.projector_type
    if not fits or widths != [network.width] * (1 + taps):
        raise ModelFileError(
            f"{source.name} is the projector of another model: a {family.title} of width "
            f"{widths[0]}, not a {network.architecture} of width {network.width}."
        )
    return projector


def _from_mmproj(source: Checkpoint) -> Projector:
    stated = Settings(source.metadata)
    kind = "clip.projector_type" if stated.get("clip.projector_type") else f"{PREFIX}projector_type"
    family = stated.choice(kind, FAMILIES)
    if not stated.flag("clip.use_gelu", False):
        raise unsupported("clip.use_gelu", False, [True])
    keys = _section(source, PREFIX)
    tensors = dict(source.tensors)
    # Older converters gave the two matrices of the feed-forward network each other's names.
    down = tensors.get("v.blk.0.ffn_down.weight")
    width = Settings(keys).count("embedding_length")
    if down and down.shape[1:] == (width,) and not family.rope:
        swap = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        tensors = {
            re.sub("ffn_(up|down)", lambda found: swap[found[0]], name): tensor
            for name, tensor in tensors.items()
        }
    return _named(family, keys | _stated_by_shapes(tensors, keys), tensors)


def _from_hub(source: Checkpoint, width: int) -> Projector:
    config = Settings(source.metadata)
    by_type = {name: family for family in FAMILIES.values() for name in family.model_types}
    family = config.choice("model_type", by_type)
    newer = Settings(source.read_json("processor_config.json")).section("image_processor")
    processor = Settings(newer or source.read_json("preprocessor_config.json"))
    processor.refuse({"do_resize": [True], "do_rescale": [True], "do_normalize": [True]})
    if not math.isclose(factor := processor.number("rescale_factor", 1 / 255), 1 / 255):
        raise unsupported("rescale_factor", factor, ["1/255"])
    keys = family.hub_keys(config, processor) | {"projection_dim": width}
    keys |= {key: processor.get(key) for key in ("image_mean", "image_std", "resample")}
    tensors = _renamed(source, family)
    family.imported(tensors, Settings(keys), True)
    return _named(family, keys, tensors)


def _from_ollama(source: Checkpoint, architecture: str, width: int) -> Projector:
    """Its one file has both halves, with the tower's tensors named much as on the hub."""
    family = FAMILIES[PROJECTOR_TYPES[architecture]]
    keys = {"attention.layer_norm_epsilon": 1e-6} | _section(source, f"{architecture}.vision.")
    stated = Settings(dict(keys))
    if family is qwen3vl.FAMILY:
        blocks = stated.count("block_count", most=MAX_LAYERS)
        keys[tower.DEEPSTACK] = qwen3vl.deepstack_flags(stated, blocks, [])
        # Go writes 0 for what a config does not state.
        keys[qwen3vl.LEAST_PIXELS] = stated.get("shortest_edge") or None
        keys[qwen3vl.MOST_PIXELS] = stated.get("longest_edge") or None
    elif tokens := Settings(source.metadata).count(f"{architecture}.mm.tokens_per_image", 0):
        patches_across = stated.count("image_size") // stated.count("patch_size")
        keys[family.merge_key] = patches_across // math.isqrt(tokens)
    tensors = _renamed(source, family)
    family.imported(tensors, Settings(keys), False)
    return _named(
        family, keys | _stated_by_shapes(tensors, keys) | {"projection_dim": width}, tensors
    )


def _stated_by_shapes(tensors: Mapping[str, Tensor], keys: Keys) -> Keys:
    """llama.cpp and Ollama go by these shapes, so their files may lack the keys or have 0."""
    found = {}
    if (up := tensors.get("v.blk.0.ffn_up.weight")) and up.shape:
        found["feed_forward_length"] = up.shape[0]
    if (
        (table := tensors.get("v.position_embd.weight"))
        and table.shape
        and not keys.get("image_size")
    ):
        found["image_size"] = math.isqrt(table.shape[0]) * Settings(keys).count("patch_size")
    return found


def _section(source: Checkpoint, prefix: str) -> Keys:
    stated = Settings(source.metadata)
    own = (key for key in source.metadata if key.startswith(prefix))
    return {key.removeprefix(prefix): stated.get(key) for key in own}


def _renamed(source: Checkpoint, family: Family) -> dict[str, Tensor]:
    tensors = {}
    for name, tensor in source.tensors.items():
        if is_tower_tensor(name):
            name = WRAPPING.sub("", name)
            for pattern, replacement in family.names.items():
                name = re.sub(pattern, replacement, name)
            if name:
                tensors[name] = tensor
    return tensors


def _named(family: Family, keys: Keys, tensors: Mapping[str, Tensor]) -> Projector:
    return Projector(
        family,
        {key: value for key, value in keys.items() if value not in (None, [])},
        {name: tensor.renamed(name) for name, tensor in tensors.items()},
    )
