"""NeMo: a tar archive, plain or gzipped, of a YAML configuration, weights and artifacts."""

import errno
import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pyengine.checkpoints.archives import tar_members
from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import MappedFile, Region, parsing
from pyengine.checkpoints.nemo import NEMO_CONFIGS
from pyengine.checkpoints.nemo.ranks import RANK_FOLDER, merge_ranks
from pyengine.checkpoints.nemo.shards import read_sharded
from pyengine.checkpoints.nemo.yaml_reader import read_config
from pyengine.checkpoints.tensor import Tensor
from pyengine.checkpoints.torch_reader import read_saved
from pyengine.errors import ModelFileError

WEIGHTS = "model_weights.ckpt"
SHARD_FOLDERS = ("model_weights/", "weights/")


def read(path: Path, file: MappedFile) -> Checkpoint:
    return read_members(path, tar_members(file.whole), file)


def read_unpacked(folder: Path) -> Checkpoint:
    paths = [path for path in sorted(folder.rglob("*")) if path.is_file()]
    members = {}
    try:
        for path in paths:
            members[path.relative_to(folder).as_posix()] = MappedFile.open(path).whole
    except OSError as error:
        members.clear()  # the traceback would keep them open
        if error.errno != errno.EMFILE:
            raise
        raise OSError(
            errno.EMFILE,
            f"{folder} has {len(paths):,} files, and each takes two descriptors. Raise the limit "
            "with `ulimit -n`, or open the model as one tar archive.",
        ) from None
    return read_members(folder.absolute(), members)


def read_members(path: Path, members: dict[str, Region], *opened: MappedFile) -> Checkpoint:
    name = next((name for name in NEMO_CONFIGS if name in members), None)
    if name is None:
        raise ModelFileError(
            f"{path} is a tar archive but no NeMo model: it lacks {NEMO_CONFIGS[0]}. If it holds "
            "a model, unpack it; if PyTorch before 0.1.10 wrote it, save it again."
        )
    config = read_config(members[name])
    files = [*opened, *(member.file for member in members.values())]
    tensors = read_weights(str(path), config, members, files)
    return Checkpoint(
        path.stem if opened else path.name,
        "NeMo",
        "nemo",
        config,
        tensors,
        tuple(dict.fromkeys(files)),
        read_file=partial(read_artifact, members),
    )


def read_weights(
    source: str, config: dict[str, Any], members: dict[str, Region], files: list[MappedFile]
) -> dict[str, Tensor]:
    """Adds to `files` any temporary file that a compressed member needs."""

    def state_dict(name: str) -> dict[str, Tensor]:
        _, tensors, used = read_saved(members[name])
        files.extend(used)
        return {key: tensor for key, tensor in tensors.items() if "_extra_state" not in key}

    if WEIGHTS in members:
        return state_dict(WEIGHTS)
    folders = [name.removesuffix(f"/{WEIGHTS}") for name in members if name.endswith(f"/{WEIGHTS}")]
    if ranks := {
        name: state_dict(f"{name}/{WEIGHTS}") for name in folders if RANK_FOLDER.fullmatch(name)
    }:
        with parsing(source):
            return merge_ranks(source, config, ranks)
    for folder in SHARD_FOLDERS:
        shards = {name[len(folder) :]: members[name] for name in members if name.startswith(folder)}
        if tensors := read_sharded(source, shards):
            return tensors
    raise ModelFileError(f"{source} is incomplete: it has no {WEIGHTS}, rank folders or shards.")


def read_artifact(members: Mapping[str, Region], name: str) -> bytes | None:
    """NeMo puts a hash before an artifact's name, and "nemo:" before that in the configuration."""
    wanted = re.compile(rf"([0-9a-f]{{32}}_)?{re.escape(name.removeprefix('nemo:'))}")
    return next(
        (bytes(members[found].view()) for found in members if wanted.fullmatch(found)), None
    )
