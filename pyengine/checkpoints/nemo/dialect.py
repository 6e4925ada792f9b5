"""Restates a Megatron GPT or Llama model as transformers' configuration and tensor names."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from pyengine.checkpoints import protobuf
from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import parsing
from pyengine.checkpoints.layout import by_name
from pyengine.checkpoints.nemo.config import hub_config
from pyengine.checkpoints.nemo.mosaic import joined
from pyengine.checkpoints.tensor import Tensor

# Llama's name, GPT-2's name, then Megatron's: those of Megatron Core, and the older ones.
MODULES = (
    ("model.embed_tokens", "wte", "embedding.word_embeddings"),
    ("model.embed_positions", "wpe", "embedding.position_embeddings"),
    ("model.norm", "ln_f", "final_layernorm"),
    ("lm_head", "lm_head", "output_layer"),
    ("input_layernorm", "ln_1", "self_attention.linear_qkv.layer_norm", "input_layernorm"),
    ("qkv", "attn.c_attn", "self_attention.linear_qkv", "self_attention.query_key_value"),
    ("self_attn.o_proj", "attn.c_proj", "self_attention.linear_proj", "self_attention.dense"),
    ("post_attention_layernorm", "ln_2", "mlp.linear_fc1.layer_norm", "pre_mlp_layernorm"),
    ("post_attention_layernorm", "ln_2", "post_attention_layernorm"),
    ("mlp.gate_proj", "mlp.c_fc", "mlp.linear_fc1", "mlp.dense_h_to_4h"),
    ("mlp.up_proj", "mlp.up_proj", "mlp.dense_h_to_4h_2"),
    ("mlp.down_proj", "mlp.c_proj", "mlp.linear_fc2", "mlp.dense_4h_to_h"),
)
HUB_MODULES = {name: (llama, gpt2) for llama, gpt2, *names in MODULES for name in names}
NAME = re.compile(
    r"(?:model\.)?(?:module\.){0,8}(?:language_model\.)?(?:(?:de|en)coder\.)?"
    r"(?P<layers>layers\.(?:(?P<layer>\d+)\.)?)?(?P<module>.+)[._](?P<kind>weight|bias)"
)
MOST_LAYERS = 512
TOKENIZER_SETTINGS = {
    "tokenizer.model": "model",
    "vocab.json": "vocab_file",
    "merges.txt": "merge_file",
}


def restate_nemo(checkpoint: Checkpoint) -> Checkpoint:
    with parsing(f"The configuration of {checkpoint.name}"):
        config = hub_config(checkpoint.name, checkpoint.metadata)
        restated = replace(checkpoint, read_file=partial(read_tokenizer_file, checkpoint))
        tensors = by_name(checkpoint.name, hub_tensors(checkpoint, config))
        table = tensors.get("wte.weight") or tensors.get("model.embed_tokens.weight")
        if table:
            config["vocab_size"] = unpadded_size(restated, table.shape[0])
            for name in {table.name, "lm_head.weight"}.intersection(tensors):
                tensors[name] = tensors[name][: config["vocab_size"]]
    return replace(restated, dialect="hub", metadata=config, tensors=tensors)


def hub_tensors(checkpoint: Checkpoint, config: dict[str, Any]) -> Iterator[Tensor]:
    gpt2 = config["model_type"] == "gpt2"
    shift = gain_shift(checkpoint.metadata, config)
    for tensor in checkpoint.tensors.values():
        parts = NAME.fullmatch(tensor.name)
        if not parts or parts["module"] not in HUB_MODULES:
            if not tensor.name.endswith("inv_freq"):
                yield tensor  # for the architecture to report
            continue
        module = HUB_MODULES[parts["module"]][gpt2]
        kind = parts["kind"]
        offset = shift if "norm" in parts["module"] and kind == "weight" else 0
        for layer, stored in by_layer(tensor, parts):
            prefix = "" if layer is None else f"{'h' if gpt2 else 'model.layers'}.{layer}."
            for name, piece in unfused(module, plus(stored, offset) if offset else stored, config):
                # transformers keeps the matrices of GPT-2's layers as [in, out].
                turned = gpt2 and layer is not None and len(piece.shape) == 2
                yield (piece.transposed() if turned else piece).renamed(f"{prefix}{name}.{kind}")


def gain_shift(settings: Mapping[str, Any], config: dict[str, Any]) -> int:
    """What to add to a norm's stored gains. Either side may keep them less one."""
    centred = settings.get("normalization") == "layernorm1p" or settings.get(
        "layernorm_zero_centered_gamma"
    )
    return bool(centred) - int(config["model_type"] == "nemotron")


def by_layer(tensor: Tensor, name: re.Match[str]) -> list[tuple[int | None, Tensor]]:
    """Sharded weights have no layer's number in their names, and the layers on axis 0."""
    if not name["layers"]:
        return [(None, tensor)]
    if name["layer"]:
        return [(int(name["layer"]), tensor)]
    if tensor.shape[0] > MOST_LAYERS:
        raise ValueError(f"{tensor} has more than {MOST_LAYERS} layers")
    return [(layer, tensor[layer]) for layer in range(tensor.shape[0])]


def unfused(module: str, tensor: Tensor, config: dict[str, Any]) -> list[tuple[str, Tensor]]:
    if module == "attn.c_attn":
        return [(module, joined(tensor.name, split_qkv(tensor, config["n_head"], 1), axis=0))]
    if module == "qkv":
        groups = config["num_key_value_heads"]
        parts = split_qkv(tensor, groups, config["num_attention_heads"] // groups)
        return [(f"self_attn.{role}_proj", part) for role, part in zip("qkv", parts, strict=True)]
    if module == "mlp.gate_proj" and config["model_type"] == "nemotron":  # which has no gate
        return [("mlp.up_proj", tensor)]
    if module == "mlp.gate_proj" and tensor.shape[0] == 2 * config["intermediate_size"]:
        half = config["intermediate_size"]
        return [(module, tensor[:half]), ("mlp.up_proj", tensor[half:])]
    return [(module, tensor)]


def split_qkv(fused: Tensor, groups: int, queries: int) -> list[Tensor]:
    """Megatron stores each group's query heads, then its key head, then its value head."""
    rows = fused.shape[0]
    columns = fused.shape[1:]
    head, spare = divmod(rows, groups * (queries + 2))
    if spare:
        raise ValueError(f"{fused} does not hold {groups} groups of {queries + 2} heads")

    def heads(start: int, stop: int) -> Tensor:
        return Tensor(
            fused.name,
            fused.dtype,
            (groups * (stop - start) * head, *columns),
            lambda: fused.items().reshape(groups, queries + 2, -1)[:, start:stop],
        )

    return [heads(0, queries), heads(queries, queries + 1), heads(queries + 1, queries + 2)]


def plus(gain: Tensor, offset: int) -> Tensor:
    return Tensor(gain.name, "F32", gain.shape, lambda: gain.floats() + np.float32(offset))


def read_tokenizer_file(checkpoint: Checkpoint, name: str) -> bytes | None:
    """The configuration says which members play the parts of a hub folder's tokenizer files."""
    settings = checkpoint.metadata.get("tokenizer") or {}
    member = settings.get(TOKENIZER_SETTINGS.get(name)) or name
    return checkpoint.read_file(str(member).rpartition("/")[2])


def unpadded_size(checkpoint: Checkpoint, rows: int) -> int:
    """Megatron pads the vocabulary with rows that are no tokens and must never be chosen."""
    if description := checkpoint.read_json("tokenizer.json"):
        added = [token["id"] + 1 for token in description.get("added_tokens", ())]
        vocabulary = description["model"]["vocab"]  # ids by spelling, or a unigram's list
        last = max(vocabulary.values()) if isinstance(vocabulary, dict) else len(vocabulary) - 1
        size = max([last + 1, *added])
    elif model := checkpoint.read_file("tokenizer.model"):
        size = sum(number == 1 for number, _ in protobuf.fields(model))  # field 1 is a piece
    else:
        size = max(checkpoint.read_json("vocab.json").values(), default=-1) + 1
    return min(size or rows, rows)
