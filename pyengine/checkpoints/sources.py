"""From what a user names, a path or a hub id, to a checkpoint."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.folders import WEIGHT_SUFFIXES, open_path

Source: TypeAlias = str | os.PathLike[str]

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_checkpoint(
    source: Source, *, file: str | None = None, revision: str | None = None, weights: bool = True
) -> Checkpoint:
    """Open a model file of any container, a folder, or a hub id such as "owner/name".

    `file` chooses among the files of a folder or repository, and `revision` is a branch, tag or
    commit on the hub. `weights=False` is for when only metadata and companions are needed: it
    fetches no weights where the container allows that, and the result may have no tensors.
    """
    if not is_hub_id(source, file):
        return open_path(local_path(source, file, revision), weights)
    from pyengine.checkpoints.hub import open_repository

    return open_repository(str(source), file, revision, weights)


def is_hub_id(source: Source, file: str | None = None) -> bool:
    """Whatever can be told to be a path is one, so that a slip in it never goes to the hub."""
    return (
        isinstance(source, str)
        and HUB_ID.fullmatch(source) is not None
        and not Path(source).parent.exists()
        and (file is not None or not source.lower().endswith((*WEIGHT_SUFFIXES, ".json")))
    )


def local_path(source: Source, file: str | None, revision: str | None) -> Path:
    if not os.fspath(source):
        raise ValueError('The source is empty. Give a path, or a hub id such as "owner/name".')
    path = Path(source).expanduser()
    if file is not None:
        if path.is_file():
            raise ValueError(f"`file` chooses within a folder or repository, and {path} is a file.")
        path /= file
    if not path.is_file() and not path.is_dir():
        if path.exists():
            raise ValueError(f"{path} is a pipe or a device. A model must be a file, to be mapped.")
        raise FileNotFoundError(
            f"There is no file or folder {path}. Check the path; a model on the hub is named "
            '"owner/name".'
        )
    if revision is not None:
        raise ValueError(f"`revision` is for models on the hub, and {path} is a local path.")
    return path


def as_language_model(checkpoint: Checkpoint) -> Checkpoint:
    """Restate legacy GGML in the gguf dialect and NeMo in the hub dialect, on the same files."""
    if checkpoint.dialect == "ggml":
        from pyengine.checkpoints.ggml_dialect import restate_ggml

        return restate_ggml(checkpoint)
    if checkpoint.dialect == "nemo":
        from pyengine.checkpoints.nemo.dialect import restate_nemo

        return restate_nemo(checkpoint)
    return checkpoint
