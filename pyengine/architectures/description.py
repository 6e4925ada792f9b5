"""From a checkpoint of either dialect, and the caller's corrections, to a checked network."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from pyengine.architectures import families, sentence_modules, usage
from pyengine.architectures.layers import hub_rope, pooled, rope
from pyengine.architectures.layers.embeddings import HAS_HEAD, HEAD, TOKEN_TABLE, TYPE_TABLE
from pyengine.architectures.network import Network
from pyengine.architectures.settings import Settings, unsupported
from pyengine.architectures.translation import Keys, ModelType, is_tied
from pyengine.architectures.unknown_keys import check_config_keys, check_gguf_keys, without_keys
from pyengine.checkpoints import Checkpoint, Source, Tensor, as_language_model
from pyengine.errors import ModelFileError

LoraSource: TypeAlias = Source | tuple[Source, float]

SHORT_NAMES = {
    "rope_base": "rope.freq_base",
    "rope_scale": "rope.scaling.factor",
    "sliding_window": "attention.sliding_window",
}
# These files have the usual tensors, but rotated: their inputs would have to be as well.
GGUF_REFUSED: dict[str, list[object]] = {"prism.hadamard.version": []}
CLASSIFIER = re.compile(r"For(Sequence|Token)Classification|RewardModel")
SCORER = re.compile(r"(score|classifier)\.")
QWEN3_RERANKER = re.compile("qwen3.?reranker", re.IGNORECASE)


def describe(
    checkpoint: Checkpoint,
    *,
    overrides: Mapping[str, Any] | None = None,
    lora: LoraSource | None = None,
) -> Network:
    """Recognise a checkpoint's family and check all its tensors, reading only the small ones.

    `overrides` sets hyperparameters that the file lacks or has wrong: `context_length`,
    `norm_eps`, `rope_base`, `rope_scale`, `sliding_window`, or a GGUF key without its prefix.
    None removes a key of the GGUF or the config.
    `lora` is an adapter's path or hub id, or a pair of that and a scale.
    """
    checkpoint = as_language_model(checkpoint)
    read = _from_hub if checkpoint.dialect == "hub" else _from_gguf
    network = read(checkpoint, _checked(overrides))
    # Asking for these traces the forward pass, and leaves no setting unread or unchecked.
    _ = network.context_length, network.pooling
    settings = network.model.settings
    if idle := sorted(network.overridden - settings.read.keys()):
        known = ["norm_eps", *SHORT_NAMES, *sorted(settings.read)]
        raise ValueError(
            f"This {network.architecture} model has no hyperparameter {', '.join(idle)}. "
            f"overrides takes: {', '.join(known)}."
        )
    if not network.hub_order:
        check_gguf_keys(settings)
    if lora is None:
        return network
    from pyengine.architectures.lora import adapted

    return adapted(network, lora)


def require_supported(checkpoint: Checkpoint, overrides: Mapping[str, Any] | None = None) -> None:
    """Refuse a model that cannot run, by its config or GGUF keys alone. It needs no tensors."""
    checkpoint = as_language_model(checkpoint) if checkpoint.dialect == "gguf" else checkpoint
    if checkpoint.dialect == "hub":
        _from_hub(checkpoint, _checked(overrides))  # which builds no forward pass yet
    elif checkpoint.dialect == "gguf":
        families.find(checkpoint.metadata.get("general.architecture", "missing"))


def _checked(overrides: object) -> Mapping[str, Any]:
    if not isinstance(overrides, Mapping | None):
        raise TypeError(
            f'overrides must be a dict such as {{"rope_base": 1e6}}, not {overrides!r}.'
        )
    return overrides or {}


def _from_gguf(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Network:
    if checkpoint.metadata.get("general.type") == "adapter":
        raise ModelFileError(f"{checkpoint.name} is an adapter. Pass it as `lora`, with its model.")
    if checkpoint.metadata.get("general.architecture") == "clip":
        raise ModelFileError(
            f"{checkpoint.name} is a vision half. Pass it as projector=, with its model."
        )
    Settings(checkpoint.metadata).refuse(GGUF_REFUSED)
    architecture = checkpoint.metadata.get("general.architecture", "missing")
    corrections = _corrections(architecture, overrides)
    stated = _prefixed(architecture, corrections)
    metadata = _without_nulls(checkpoint.metadata | stated)
    removed = checkpoint.metadata.keys() - metadata.keys()
    # Stated outright, so that a converted file does not depend on another program's default.
    settings = Settings(metadata, f"{architecture}.", defaults=families.find(architecture).defaults)
    if base := settings.get(rope.BASE):
        metadata.setdefault(f"{architecture}.{rope.BASE}", base)
    return Network(
        architecture,
        metadata,
        {name: _as_matrix(tensor) for name, tensor in checkpoint.tensors.items()},
        assumed=checkpoint.assumed.difference(stated),
        overridden=frozenset(key for key in corrections if f"{architecture}.{key}" not in removed),
    )


def _from_hub(checkpoint: Checkpoint, overrides: Mapping[str, Any]) -> Network:
    architecture, hub, stated = _text_model(checkpoint.metadata, checkpoint.name)
    present = stated.keys() | hub_rope.stated_keys(Settings(stated)).keys()
    removable = present - SHORT_NAMES.keys()
    removed = {key for key, value in overrides.items() if value is None and key in removable}
    corrections = _corrections(architecture, without_keys(overrides, removed))
    base = Settings(corrections, overridden=corrections).number(rope.BASE, 0)
    config = hub.read(without_keys(stated, removed), base)
    keys, factors, promised = hub.translate(config)
    check_config_keys(config, hub)
    module_keys, dense_layers = sentence_modules.read_modules(checkpoint)
    keys |= module_keys
    tensors = hub.tensors(checkpoint.tensors) | factors | dense_layers
    if families.find(architecture).bidirectional:
        _settle_encoder_head(keys, tensors)
        keys[usage.USUAL_LENGTH] = sentence_modules.usual_length(checkpoint)
    else:
        _settle_decoder_head(keys, tensors, checkpoint, tied=is_tied(config))
    keys = _without_nulls(keys | corrections)
    return Network(
        architecture,
        {"general.architecture": architecture} | _prefixed(architecture, keys),
        tensors,
        hub_order=True,
        assumed=checkpoint.assumed,
        overridden=frozenset(corrections),
        promised=promised,
        spelling=hub.hub_name,
    )


def _as_matrix(tensor: Tensor) -> Tensor:
    """llama.cpp's converter stores a matrix of one row as a vector."""
    if tensor.name in (TYPE_TABLE, pooled.SCORER) and len(tensor.shape) == 1:
        return Tensor(tensor.name, tensor.dtype, (1, *tensor.shape), lambda: tensor.data)
    return tensor


def _settle_encoder_head(keys: Keys, tensors: dict[str, Tensor]) -> None:
    """A classifier of one label is a reranker's. Any other head is dropped, and the body embeds."""
    if pooled.SCORER in tensors and tensors[pooled.SCORER].shape[:1] == (1,):
        keys[usage.POOLING] = usage.RANK
        return
    keys.setdefault(usage.POOLING, usage.MEAN)
    for name in [name for name in tensors if name.startswith(("cls.", "classifier.", HEAD))]:
        del tensors[name]


def _settle_decoder_head(
    keys: Keys, tensors: dict[str, Tensor], checkpoint: Checkpoint, *, tied: bool
) -> None:
    # Of a tied pair, either may have been saved.
    if tied and TOKEN_TABLE not in tensors and HEAD in tensors:
        tensors[TOKEN_TABLE] = tensors.pop(HEAD).renamed(TOKEN_TABLE)
    # Nothing but its name tells Qwen3-Reranker from a chat model.
    if QWEN3_RERANKER.search(f"{checkpoint.name} {checkpoint.metadata.get('_name_or_path')}"):
        keys |= {usage.POOLING: usage.RANK, pooled.LABELS: pooled.YES_AND_NO}
        if score := tensors.pop("score.weight", None):
            tensors[pooled.SCORER] = score.renamed(pooled.SCORER)
    # Any other classifier's or reward model's own head is not run, so its body only embeds.
    classifies = CLASSIFIER.search(str(checkpoint.metadata.get("architectures")))
    for name in [name for name in tensors if classifies and SCORER.match(name)]:
        del tensors[name]
    if HEAD not in tensors and (classifies or not tied):
        keys[HAS_HEAD] = False


def _text_model(stated: Mapping[str, Any], name: str) -> tuple[str, ModelType, Mapping[str, Any]]:
    """The architecture, model type and config of the model, or of its text part."""
    config = Settings(stated)
    if (model_type := config.get("model_type")) is None:
        raise ModelFileError(
            f"{name} does not say what kind of model it is: it needs a config.json "
            "with a model_type beside its weights. An adapter is passed as `lora`, with its model."
        )
    known: list[str] = []
    for architecture, hub in families.model_types():
        if model_type == hub.name and (not hub.marker or config.get(hub.marker) is True):
            return architecture, hub, stated
        if model_type == hub.wrapper:
            shared = ("tie_word_embeddings", "quantization_config", "vision_config")
            outer = {key: config.get(key) for key in shared}
            text = dict(config.section("text_config"))
            text |= {key: value for key, value in outer.items() if value is not None}
            if text.get("model_type") in (None, model_type):
                text["model_type"] = hub.name
            return _text_model(text, name)
        known += filter(None, (hub.name, hub.wrapper))
    raise unsupported("model_type", model_type, sorted(set(known)))


def _corrections(architecture: str, overrides: Mapping[str, Any]) -> dict[str, Any]:
    names = SHORT_NAMES | {"norm_eps": families.find(architecture).eps_key}
    corrections = {names.get(name, str(name)): value for name, value in overrides.items()}
    # Saved as a GGUF, these must be floats even if the caller wrote a whole number.
    for key in (names["rope_base"], names["rope_scale"], names["norm_eps"]):
        if corrections.get(key) is not None:
            corrections[key] = Settings(corrections, overridden=corrections).number(key)
    return corrections


def _without_nulls(keys: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}


def _prefixed(architecture: str, keys: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{architecture}.{key}": value for key, value in keys.items()}
