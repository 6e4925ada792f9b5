"""Models on disk: which file of a folder holds the weights, and what belongs with it."""

import os
from collections.abc import Collection
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.containers import read_container
from pyengine.checkpoints.files import damaged, json_object, parsing, require_inside
from pyengine.checkpoints.gguf_reader import split_names
from pyengine.checkpoints.layout import by_name, is_no_weight_matrix, refuse_unfilled
from pyengine.checkpoints.nemo import NEMO_CONFIGS
from pyengine.errors import ModelFileError

CONFIG = "config.json"
INDEX_SUFFIX = ".index.json"
USUAL_WEIGHTS = (  # best first
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
WEIGHT_SUFFIXES = (".gguf", ".ggml", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".nemo")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def weight_files(names: Collection[str]) -> list[str]:
    """The files that could each be the model, judged by their names."""
    for usual in USUAL_WEIGHTS:
        if usual in names:
            return [usual]
    if indexes := sorted(name for name in names if name.endswith(INDEX_SUFFIX)):
        return indexes
    candidates = sorted(
        name
        for name in names
        if name.lower().endswith(WEIGHT_SUFFIXES)
        and not PurePosixPath(name).name.startswith((".", "mmproj", "training_args"))
    )
    # A split counts once, as the first of its parts that is there.
    return sorted({split_names(name)[0]: name for name in reversed(candidates)}.values())


def choose_weights(source: str, names: Collection[str]) -> str:
    found = weight_files(names)
    if not found:
        raise ModelFileError(
            f"{source} holds no model: it has no GGUF, GGML, safetensors, PyTorch or NeMo file."
        )
    if len(found) > 1:
        raise ValueError(f"{source} holds several models. Choose a `file`: {', '.join(found)}.")
    return found[0]


def open_path(path: Path, weights: bool) -> Checkpoint:
    return open_folder(path, weights) if path.is_dir() else open_file(path)


def open_folder(folder: Path, weights: bool) -> Checkpoint:
    if any((folder / name).is_file() for name in NEMO_CONFIGS):
        from pyengine.checkpoints.nemo.reader import read_unpacked

        return read_unpacked(folder)
    names = {path.name for path in folder.iterdir() if not path.is_dir()}
    if not weights and names.intersection(TOKENIZER_FILES):
        return with_companions(Checkpoint("", "folder", "hub", {}, {}), folder)
    return open_file(folder / choose_weights(f"The folder {folder}", names))


def open_file(path: Path) -> Checkpoint:
    """Open a file of any container, or the shards that an index lists."""
    checkpoint = read_shards(path) if path.name.endswith(INDEX_SUFFIX) else read_weights(path)
    return with_companions(checkpoint, path.parent) if checkpoint.dialect == "hub" else checkpoint


def read_weights(path: Path) -> Checkpoint:
    checkpoint = read_container(path)
    # A bare file of tensors may hold anything, zeros too. A model's matrices are never zero.
    if checkpoint.dialect == "hub" and (path.parent / CONFIG).is_file():
        refuse_unfilled(checkpoint.files[0].whole, checkpoint.tensors.values(), is_no_weight_matrix)
    return checkpoint


def read_weight_map(index: Path) -> dict[str, str]:
    """Which shard holds each tensor."""
    with parsing(str(index)):
        weight_map = dict(json_object(str(index), index.read_bytes())["weight_map"])
        for shard in weight_map.values():
            require_inside(str(index), shard)
    if not weight_map:
        raise damaged(str(index), "it lists no tensors")
    # Under many spellings, one shard would be read many times.
    return {name: str(PurePosixPath(shard)) for name, shard in weight_map.items()}


def read_shards(index: Path) -> Checkpoint:
    weight_map = read_weight_map(index)
    names = sorted(set(weight_map.values()))
    if missing := [name for name in names if not is_file(index.parent / name)]:
        raise ModelFileError(f"{index.parent} is incomplete: it lacks {', '.join(missing)}.")
    shards = {name: read_weights(index.parent / name) for name in names}
    if absent := [name for name, shard in weight_map.items() if name not in shards[shard].tensors]:
        raise ModelFileError(
            f"{index} lists tensors that its shards lack: {', '.join(absent)}. "
            "Download the folder again."
        )
    tensors = (tensor for shard in shards.values() for tensor in shard.tensors.values())
    files = tuple(file for shard in shards.values() for file in shard.files)
    return replace(shards[names[0]], tensors=by_name(str(index), tensors), files=files)


def with_companions(checkpoint: Checkpoint, folder: Path) -> Checkpoint:
    """Let a checkpoint read the files beside it, and take config.json as its metadata."""
    folder = folder.absolute()
    read_file = partial(read_companion, folder)
    if config := read_file(CONFIG):
        metadata = json_object(str(folder / CONFIG), config)
        return replace(checkpoint, name=folder.name, metadata=metadata, read_file=read_file)
    return replace(checkpoint, name=checkpoint.name or folder.name, read_file=read_file)


def read_companion(folder: Path, name: str) -> bytes | None:
    require_inside(str(folder), name)
    path = folder / name
    return path.read_bytes() if is_file(path) else None


def is_file(path: Path) -> bool:
    """For a name that a file states: `Path.is_file` raises if it is too long."""
    return os.path.isfile(path)  # noqa: PTH113
