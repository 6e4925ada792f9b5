"""From what a user names, a path or a hub id, to a checkpoint."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.choosing import WEIGHT_SUFFIXES, Wanted, is_gguf
from pyengine.checkpoints.folders import open_path
from pyengine.checkpoints.gguf_dialects import restate_gguf

Source: TypeAlias = str | os.PathLike[str]
Check: TypeAlias = Callable[[Checkpoint], object]
"""Raises if a model is not worth downloading. Its tensors' values are only stand-ins."""

REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
TAGGED = re.compile(r"(.{2,}):([\w.-]+)")  # one letter before a colon is a drive


def open_checkpoint(
    source: Source,
    *,
    file: str | None = None,
    revision: str | None = None,
    weights: bool = True,
    check: Check | None = None,
) -> Checkpoint:
    """Open a model file of any container, a folder, or a hub id such as "owner/name".

    A tag, as in "owner/name:Q4_K_M", or `file`, a name or a glob, chooses among the files of a
    folder or repository. `revision` is a branch, tag or commit on the hub. `weights=False` is for
    when only metadata and companions are needed: it fetches no weights where the container allows
    that, and the result may have no tensors. `check` is called before weights are downloaded.
    """
    return _open(source, revision, Wanted(file, weights=weights), check)


def open_adapter(source: Source) -> Checkpoint:
    """As `open_checkpoint`, but where an adapter lies beside a model, it is the adapter."""
    return _open(source, None, Wanted(adapter=True), None)


def is_hub_id(source: object, file: str | None = None) -> bool:
    """Whatever can be told to be a path is one, so that a slip in it never goes to the hub."""
    if not isinstance(source, str):
        return False
    repository, tag = split_tag(source)
    return (
        REPOSITORY.fullmatch(repository) is not None
        and not Path(repository).parent.exists()
        and bool(file or tag or not repository.lower().endswith((*WEIGHT_SUFFIXES, ".json")))
    )


def split_tag(source: str, file: str | None = None) -> tuple[str, str | None]:
    """The two halves of a name such as owner/name:Q8_0."""
    if not (found := TAGGED.fullmatch(source)):
        return source, None
    if file is not None:
        raise ValueError(f"Both :{found[2]} and file={file!r} choose a file. Leave one out.")
    return found[1], found[2]


def as_language_model(checkpoint: Checkpoint) -> Checkpoint:
    """Restate GGML and any GGUF as llama.cpp's, and NeMo as the hub's, without copying."""
    if checkpoint.dialect == "gguf":
        return restate_gguf(checkpoint)
    if checkpoint.dialect == "ggml":
        from pyengine.checkpoints.ggml_dialect import restate_ggml

        return restate_ggml(checkpoint)
    if checkpoint.dialect == "nemo":
        from pyengine.checkpoints.nemo.dialect import restate_nemo

        return restate_nemo(checkpoint)
    return checkpoint


def _open(source: Source, revision: str | None, wanted: Wanted, check: Check | None) -> Checkpoint:
    if not is_hub_id(source, wanted.file):
        return _open_local(source, revision, wanted)
    from pyengine.checkpoints.copies import find_copy

    repository, tag = split_tag(str(source), wanted.file)
    if copy := find_copy(repository, revision, tag):
        return open_path(copy, wanted)
    from pyengine.checkpoints.hub import locate

    model = locate(repository, revision, wanted._replace(tag=tag))
    if tag and wanted.weights and not is_gguf(model.file):
        raise FileNotFoundError(
            f"{repository} has no {tag} file. `load` and `pull` make one; here, leave :{tag} out."
        )
    if not wanted.weights and model.file and not model.is_cached and (headers := model.headers()):
        return replace(headers, tensors={})
    return model.open(check)


def _open_local(source: Source, revision: str | None, wanted: Wanted) -> Checkpoint:
    if not os.fspath(source):
        raise ValueError('The source is empty. Give a path, or a hub id such as "owner/name".')
    path = Path(source).expanduser()
    if not path.exists() and Path(split_tag(str(path))[0]).is_dir():
        folder, tag = split_tag(str(path), wanted.file)
        path = Path(folder)
        wanted = wanted._replace(tag=tag)
    if wanted.file is not None and path.is_file():
        raise ValueError(f"`file` chooses within a folder or repository, and {path} is a file.")
    if wanted.file is not None and (path / wanted.file).exists():
        path /= wanted.file
        wanted = wanted._replace(file=None)
    if not path.exists():
        raise FileNotFoundError(f"There is no file or folder {path}. {_advice(source)}")
    if not path.is_file() and not path.is_dir():
        raise ValueError(f"{path} is a pipe or a device. A model must be a file, to be mapped.")
    if revision is not None:
        raise ValueError(f"`revision` is for models on the hub, and {path} is a local path.")
    return open_path(path, wanted)


def _advice(source: Source) -> str:
    owner = Path(source).parent
    if isinstance(source, str) and REPOSITORY.fullmatch(split_tag(source)[0]) and owner.exists():
        return f"Check the path. It is not looked for on the hub, because {owner} exists here."
    return 'Check the path; a model on the hub is named "owner/name".'
