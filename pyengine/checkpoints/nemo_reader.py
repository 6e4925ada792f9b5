"""NeMo: a tar archive, plain or gzipped, of a YAML configuration, weights and artifacts."""

import errno
import re
from collections.abc import Mapping
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from pyengine.checkpoints.archives import tar_members
from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.files import MappedFile, Region, parsing
from pyengine.checkpoints.folders import NEMO_CONFIGS
from pyengine.checkpoints.nemo_ranks import RANK_FOLDER, merge_ranks
from pyengine.checkpoints.nemo_shards import read_sharded
from pyengine.checkpoints.tensor import Tensor
from pyengine.checkpoints.torch_reader import read_saved
from pyengine.errors import ModelFileError

WEIGHTS = "model_weights.ckpt"
SHARD_FOLDERS = ("model_weights/", "weights/")
MOST_CONFIG_BYTES = 2**22
NODE_BYTES = 16  # what a key or value counts for, beside its text
LONGEST_INTEGER = 20


class ConfigLoader(yaml.SafeLoader):
    """PyYAML takes 1e-6 for a string, and NeMo takes it for a number."""

    nodes = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Parsing is slow, so stop at the limit and not at the end."""
        self.nodes += 1
        require_room(MOST_CONFIG_BYTES - NODE_BYTES * self.nodes)
        return super().compose_node(parent, index)

    def construct_document(self, node: yaml.Node) -> Any:
        """Aliases of aliases can double a document at each line, so measure it written out."""
        pending, room = [node], MOST_CONFIG_BYTES
        while pending:
            part = pending.pop()
            if isinstance(part, yaml.MappingNode):
                pending += chain.from_iterable(part.value)
            elif isinstance(part, yaml.SequenceNode):
                pending += part.value
            elif part.tag.endswith(":int") and len(part.value) > LONGEST_INTEGER:
                # Long ones take quadratic time: in base 60, or as keys whose hashes collide.
                raise ValueError(f"it has an integer of more than {LONGEST_INTEGER} characters")
            room -= len(part.value) + NODE_BYTES
            require_room(room)
        return super().construct_document(node)


def require_room(room: int) -> None:
    if room < 0:
        raise ValueError("it holds too much for a configuration, counting its aliases")


ConfigLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def read_nemo(path: Path, file: MappedFile) -> Checkpoint:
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


def read_config(region: Region) -> dict[str, Any]:
    if region.size > MOST_CONFIG_BYTES:
        raise region.damaged(f"it has {region.size:,} bytes, too many for a configuration")
    with parsing(region.name, yaml.YAMLError):
        config = yaml.load(bytes(region.view()), ConfigLoader)
    if not isinstance(config, dict):
        raise region.damaged("it holds no settings")
    return config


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
