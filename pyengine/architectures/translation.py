"""Between the hub's dialect (config.json, transformers' names) and GGUF's, in both directions."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_LAYERS, Settings
from pyengine.architectures.tensors import Order
from pyengine.checkpoints import Tensor

# What multimodal models, torch.compile, parallel trainers, TRL and PEFT put around a model.
WRAPPING = re.compile(
    r"^(?:(?:model|(?:language|text|pretrained|base)_model|transformer|module|_\w+)\.)+"
    r"|(?<=\.)(?:_orig_mod|_\w+_wrapped_module)\."
)
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
# A model's other senses, heads that draft tokens or estimate rewards, and saved buffers.
IRRELEVANT = re.compile(
    r"(vision_\w+|visual|audio_\w+|multi_modal_projector|connector|embed_vision|embed_audio)\."
    r"|(mtp|v_head|value_head)\."
    r"|.*\.(\w*inv_freq|cos_cached|sin_cached|attn\.bias|attn\.masked_bias|_extra_state)$"
)

Keys: TypeAlias = dict[str, Any]


class Translation(NamedTuple):
    """How the hub spells one layer's keys and tensors. Every field is optional."""

    names: Mapping[str, str] = {}
    """Of tensors outside the blocks: the hub's, then GGUF's. ".weight" and ".bias" carry over."""
    block_names: Mapping[str, str] = {}
    """The same within a block. A 0 stands for any number."""
    counts: Mapping[str, str] = {}
    """Integer keys that mean the same on both sides: the hub's, then GGUF's."""
    numbers: Mapping[str, str] = {}
    """The same for floats."""
    to_gguf: Callable[[Settings], Keys] = lambda config: {}
    """The other GGUF keys, without the architecture's prefix, from a config."""
    to_hub: Callable[[Scope], Keys] = lambda model: {}
    """The reverse."""
    refused: Mapping[str, Sequence[Any]] = {}
    """Config keys that ask for what is not built, each with its harmless values."""
    promised: Callable[[Settings], Iterable[str]] = lambda config: ()
    """Tensors that a GGUF may lack, but that a config calls for in each block."""
    imported: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """GGUF's values for a tensor of the hub, under GGUF's name. Large ones must not be copied."""
    exported: Callable[[Tensor], Tensor] = lambda tensor: tensor
    """The reverse."""
    order: Callable[[Scope, str], Order | None] = lambda model, name: None
    """How GGUF rearranges the rows of the tensor of this name, if it does."""


class Translated(NamedTuple):
    """What a config comes to in GGUF's dialect."""

    keys: Keys  # without the architecture's prefix
    factors: dict[str, Tensor]  # rope's, which GGUF holds as tensors
    promised: frozenset[str]  # tensors that a GGUF may lack, but that this config calls for


@dataclass(frozen=True)
class ModelType:
    """One `model_type` of the hub. Where its translations overlap, the later one wins."""

    name: str
    translations: Sequence[Translation]
    wrapper: str | None = None
    """The multimodal model_type whose text part this is."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What transformers assumes for an absent key."""
    spellings: Mapping[str, str] = field(default_factory=dict)
    """Llama's name for a key, then this model type's."""
    synonyms: Mapping[str, str] = field(default_factory=dict)
    """Another name that a config may use, then the key that it stands in for."""
    unread: Collection[str] = ()
    """Keys that its configs may state, but that transformers passes over."""
    fused_experts: bool = False
    """transformers cannot load its experts one by one."""
    marker: str | None = None
    """A key that is true in its configs, where another family has the same model_type."""
    ignored: str | None = None
    """A pattern for the start of the names of tensors that take no part in the results."""
    root: str = "model"
    blocks: str = "layers"

    def read(self, stated: Mapping[str, Any], rope_base: float = 0) -> Settings:
        """A config.json as transformers takes it, unless it asks for what is not built.

        An overridden `rope_base` goes in here, because rope's factors may depend on it.
        """
        values = {key: value for key, value in stated.items() if key not in self.unread}
        if values.get("rope_parameters") is None:  # for other keys, null turns a default off
            values.pop("rope_parameters", None)
        for synonym, key in self.synonyms.items():
            if values.get(synonym) is not None:
                values[key] = values.pop(synonym)
        overrides = {"rope_theta": rope_base} if rope_base else {}
        values = {**self.defaults, **values, **overrides}
        config = Settings(values, overridden=overrides, spellings=self.spellings)
        for translation in self.translations:
            config.refuse(translation.refused)
        return config

    def translate(self, config: Settings) -> Translated:
        keys: Keys = {}
        in_each_block: list[str] = []
        for translation in self.translations:
            keys |= {key: config.count(name) for name, key in translation.counts.items()}
            keys |= {key: config.number(name) for name, key in translation.numbers.items()}
            keys |= translation.to_gguf(config)
            in_each_block += translation.promised(config)
        factors = {
            name: Tensor.from_array(name, keys.pop(name).astype(np.float32))
            for name in [key for key in keys if key.endswith(".weight")]
        }
        promised = {f"blk.{i}.{name}" for name in in_each_block for i in range(keys["block_count"])}
        return Translated(keys, factors, frozenset(promised))

    def config(self, model: Scope) -> Keys:
        """The reverse of `translate`."""
        config: Keys = {"model_type": self.name}
        for translation in self.translations:
            for name, key in {**translation.counts, **translation.numbers}.items():
                config[name] = model.settings.get(key)
            config |= translation.to_hub(model)
        return {self.spellings.get(key, key): value for key, value in config.items()}

    def tensors(self, found: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Under GGUF's names. One that has none keeps its own, and is reported as unused."""
        tensors: dict[str, Tensor] = {}
        for hub_name, tensor in found.items():
            name = self.gguf_name(hub_name)
            if name is not None and name not in tensors:
                tensors[name] = self.imported(tensor.renamed(name))
            elif not is_irrelevant(hub_name) and not self._is_ignored(hub_name):
                tensors[hub_name] = tensor
        return tensors

    def imported(self, tensor: Tensor) -> Tensor:
        for translation in self.translations:
            tensor = translation.imported(tensor)
        return tensor

    def exported(self, tensor: Tensor) -> Tensor:
        for translation in reversed(self.translations):
            tensor = translation.exported(tensor)
        return tensor

    def order(self, model: Scope, name: str) -> Order | None:
        return next(filter(None, (each.order(model, name) for each in self.translations)), None)

    def gguf_name(self, hub_name: str) -> str | None:
        return _renamed(self._bare(hub_name), self._gguf_names)

    def hub_name(self, name: str) -> str:
        bare = _renamed(name, self._hub_names)
        return f"{self.root}.{bare}" if bare and not bare.startswith("lm_head") else bare or name

    def _bare(self, hub_name: str) -> str:
        name = WRAPPING.sub("", hub_name).removeprefix(f"{self.root}.")
        return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")

    def _is_ignored(self, hub_name: str) -> bool:
        return bool(self.ignored and re.match(self.ignored, self._bare(hub_name)))

    @cached_property
    def _gguf_names(self) -> dict[str, str]:
        names: dict[str, str] = {}
        for translation in self.translations:
            names |= translation.names
            for hub_name, name in translation.block_names.items():
                names[f"{self.blocks}.0.{hub_name}"] = f"blk.0.{name}"
        return names

    @cached_property
    def _hub_names(self) -> dict[str, str]:
        return {name: hub_name for hub_name, name in self._gguf_names.items()}


def hub_block_count(config: Settings) -> int:
    return config.count("num_hidden_layers", most=MAX_LAYERS)


def is_tied(config: Settings) -> bool:
    return config.flag("tie_word_embeddings", False)


def is_irrelevant(hub_name: str) -> bool:
    return IRRELEVANT.match(WRAPPING.sub("", hub_name)) is not None


def biases(key: str, *matrices: str) -> Translation:
    """A flag of the config, which says that these matrices have biases."""
    names = [f"{matrix}.bias" for matrix in matrices]
    return Translation(
        to_hub=lambda model: {key: any(block.has(names[-1]) for block in model.blocks())},
        promised=lambda config: names if config.flag(key, False) else (),
    )


def _renamed(name: str, table: Mapping[str, str]) -> str | None:
    numbers = iter(NUMBER.findall(name))
    general = NUMBER.sub("0", name)
    stem, _, suffix = general.rpartition(".")
    if general in table:
        renamed = table[general]
    elif stem in table and suffix in ("weight", "bias"):
        renamed = f"{table[stem]}.{suffix}"
    else:
        return None
    return NUMBER.sub(lambda _: next(numbers), renamed)
