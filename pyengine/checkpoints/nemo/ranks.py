"""Joins the state dicts of a tensor- and pipeline-parallel Megatron run into one."""

import re
from typing import Any

from pyengine.checkpoints.nemo.mosaic import joined
from pyengine.checkpoints.tensor import Tensor
from pyengine.errors import ModelFileError

RANK_FOLDER = re.compile(r"(?:mp|tp)_rank_(\d{1,4})(?:_pp_rank_(\d{1,4}))?")
LAYER = re.compile(r"(?<=\.layers\.)\d{1,6}(?=\.)")
FIRST_FEED_FORWARD = re.compile(r"\.(linear_fc1|dense_h_to_4h)\.(weight|bias)$")
SPLIT_BY_ROWS = re.compile(
    r"\.(word_embeddings|output_layer|linear_qkv|query_key_value|linear_fc1|dense_h_to_4h(_2)?)"
    r"\.(weight|bias)$"
)
SPLIT_BY_COLUMNS = re.compile(r"\.(linear_proj|dense|linear_fc2|dense_4h_to_h)\.weight$")
# The last stage of a pipeline keeps its own copy of a tied embedding.
TIED_COPY = re.compile(r"model\.(module\.)?word_embeddings\.weight")


def is_gpt(config: dict[str, Any]) -> bool:
    """Whether a configuration is that of a decoder-only Megatron model."""
    target = config.get("target")
    if target is None:
        return "num_layers" in config and "num_attention_heads" in config
    return re.search(r"\.MegatronGPT\w*$", str(target)) is not None


def merge_ranks(
    source: str, config: dict[str, Any], ranks: dict[str, dict[str, Tensor]]
) -> dict[str, Tensor]:
    """`ranks` has the tensors of each rank's folder."""
    if not is_gpt(config):  # how another kind of model was split is not known
        named = (
            (f"{folder}/{name}", tensor)
            for folder in ranks
            for name, tensor in ranks[folder].items()
        )
        return {name: tensor.renamed(name) for name, tensor in named}
    merged: dict[str, Tensor] = {}
    layers = 0
    glu = str(config.get("activation")).endswith("glu")
    for stage in stages(source, config, ranks):
        numbers = [int(layer[0]) for name in stage[0] if (layer := LAYER.search(name))]
        shift = layers - min(numbers, default=0)  # a stage may count from 0 again
        layers += len(set(numbers))
        for name in stage[0]:
            if not TIED_COPY.fullmatch(name):
                layer = LAYER.search(name)
                renamed = LAYER.sub(str(int(layer[0]) + shift), name, 1) if layer else name
                separate_up = "_4h." in name and name.replace("_4h.", "_4h_2.") in stage[0]
                gated = glu and not separate_up
                merged[renamed] = merge_slices(renamed, [rank[name] for rank in stage], gated)
    return merged


def stages(
    source: str, config: dict[str, Any], ranks: dict[str, dict[str, Tensor]]
) -> list[list[dict[str, Tensor]]]:
    """For each pipeline stage in order, the tensors of its tensor-parallel ranks in order."""
    grid = {
        (int(named[2] or 0), int(named[1])): tensors
        for folder, tensors in ranks.items()
        if (named := RANK_FOLDER.fullmatch(folder))
    }
    depth, width = (
        max(config.get(f"{kind}_model_parallel_size") or 1, 1 + max(at[axis] for at in grid))
        for axis, kind in enumerate(("pipeline", "tensor"))
    )
    if len(grid) != depth * width:
        raise ModelFileError(
            f"{source} is incomplete: it was saved by {width} tensor-parallel ranks in each of "
            f"{depth} stages, and has only {', '.join(sorted(ranks))}."
        )
    return [[grid[stage, rank] for rank in range(width)] for stage in range(depth)]


def merge_slices(name: str, slices: list[Tensor], gated: bool) -> Tensor:
    if gated and FIRST_FEED_FORWARD.search(name) and len(slices) > 1:
        half = slices[0].shape[0] // 2  # each rank has its share of the gate, then of up
        slices = [part[:half] for part in slices] + [part[half:] for part in slices]
    if SPLIT_BY_ROWS.search(name):
        return joined(name, slices, axis=0)
    if SPLIT_BY_COLUMNS.search(name):
        return joined(name, slices, axis=1)
    return slices[0].renamed(name)
