"""Models on disk: a file or the shards of an index, and the companions beside them."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.choosing import (
    INDEX_SUFFIX,
    USUAL_WEIGHTS,
    Wanted,
    choose,
    is_gguf,
    is_last_resort,
    model_files,
)
from pyengine.checkpoints.containers import LFS_POINTER, read_container
from pyengine.checkpoints.files import damaged, json_object, parsing, require_inside
from pyengine.checkpoints.layout import by_name, is_no_weight_matrix, refuse_unfilled
from pyengine.checkpoints.nemo import NEMO_CONFIGS
from pyengine.checkpoints.projectors import projector_among
from pyengine.errors import ModelFileError

CONFIG = "config.json"
MOST_POINTER_BYTES = 1024


def open_path(path: Path, wanted: Wanted) -> Checkpoint:
    return open_folder(path, wanted) if path.is_dir() else open_file(path)


def open_folder(folder: Path, wanted: Wanted) -> Checkpoint:
    sizes = file_sizes(folder, "*")
    unnamed = not wanted.file and not wanted.tag and sizes.keys().isdisjoint(USUAL_WEIGHTS)
    if unnamed and any((folder / name).is_file() for name in NEMO_CONFIGS):
        from pyengine.checkpoints.nemo.reader import read_unpacked

        return read_unpacked(folder)
    if wanted.file or wanted.tag or not model_files(sizes):
        # A repository of GGUFs often has a subfolder for each type.
        sizes |= {name: size for name, size in file_sizes(folder, "*/*").items() if is_gguf(name)}
    if not wanted.file and not wanted.tag:
        sizes = without_stale_indexes(folder, without_lfs_pointers(folder, sizes))
    name = choose(f"The folder {folder}", sizes, wanted)
    if not name:
        return with_companions(Checkpoint("", "folder", "hub", {}, {}), folder)
    if wanted.tag and wanted.weights and not is_gguf(name):
        raise FileNotFoundError(
            f"The folder {folder} has no {wanted.tag} file. Make one with `convert`, or leave "
            f":{wanted.tag} out and use `quantize`."
        )
    return open_file(folder / name)


def file_sizes(folder: Path, pattern: str) -> dict[str, int]:
    """By relative name. A broken link counts, so that opening it says what is wrong."""
    paths = (path for path in folder.glob(pattern) if not os.path.isdir(path))  # noqa: PTH112
    return {
        path.relative_to(folder).as_posix(): path.stat().st_size if is_file(path) else 0
        for path in paths
    }


def without_lfs_pointers(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """A clone in which Git LFS fetched one model has only pointers for the others."""
    weights = [name for name in model_files(sizes) if not name.endswith(INDEX_SUFFIX)]
    small = (name for name in weights if 0 < sizes[name] <= MOST_POINTER_BYTES)
    pointers = {name for name in small if (folder / name).read_bytes().startswith(LFS_POINTER)}
    if all(
        name in pointers or is_last_resort(name) for name in weights
    ):  # then opening one says what to do
        return sizes
    return {name: size for name, size in sizes.items() if name not in pointers}


def without_stale_indexes(folder: Path, sizes: dict[str, int]) -> dict[str, int]:
    """Saving a model in another form leaves the old index behind, with none of its shards."""
    whole_models = [name for name in sizes if name in USUAL_WEIGHTS or is_gguf(name)]
    if len(model_files(whole_models)) < 2 or USUAL_WEIGHTS[0] in sizes:
        return sizes

    def is_stale(index: str) -> bool:
        shards = read_weight_map(folder / index).values()
        return not any(is_file(folder / shard) for shard in set(shards))

    stale = [name for name in whole_models if name.endswith(INDEX_SUFFIX) and is_stale(name)]
    if len(stale) == len(whole_models):
        return sizes
    return {name: size for name, size in sizes.items() if name not in stale}


def open_file(path: Path) -> Checkpoint:
    """Open a file of any container, or the shards that an index lists."""
    checkpoint = read_shards(path) if path.name.endswith(INDEX_SUFFIX) else read_weights(path)
    if checkpoint.dialect == "gguf":
        return with_projector(checkpoint, path.absolute())
    return with_companions(checkpoint, path.parent) if checkpoint.dialect == "hub" else checkpoint


def with_projector(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    with suppress(PermissionError):  # a folder may let its files be read, but not listed
        if name := projector_among([each.name for each in path.parent.iterdir()], path.name):
            return replace(checkpoint, projector=partial(path.with_name, name))
    return checkpoint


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
    # Normalize the names, or "a" and "./a" would open one shard twice.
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
