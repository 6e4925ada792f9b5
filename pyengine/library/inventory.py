"""Listing and deleting what the hub's cache and our folder of copies hold."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from pyengine.checkpoints import copies, open_checkpoint
from pyengine.checkpoints.choosing import (
    INDEX_SUFFIX,
    is_gguf,
    model_files,
    quantization_of,
    tag_of,
    tagged,
    weight_files,
)
from pyengine.checkpoints.folders import file_sizes
from pyengine.checkpoints.gguf_reader import split_names
from pyengine.checkpoints.hub import HubModel
from pyengine.checkpoints.hub.commits import Commit, cache_folder, cache_root
from pyengine.checkpoints.projectors import written_beside
from pyengine.checkpoints.sources import REPOSITORY, split_tag
from pyengine.errors import Error

if TYPE_CHECKING:
    from huggingface_hub import CachedFileInfo, CachedRevisionInfo, HFCacheInfo


@dataclass(frozen=True)
class CachedModel:
    name: str  # as `load` and `remove_model` take it
    type: str  # of its weights, such as Q4_K_M or BF16
    size: int  # bytes on the disk
    path: Path


def list_models() -> list[CachedModel]:
    """The models in the hub's cache, whoever fetched them, and the copies converted from them."""
    copies.sweep_all()
    models = [
        CachedModel(f"{repository}:{quantize}", quantize, path.stat().st_size, path)
        for repository, quantize, path in copies.every_copy()
    ]
    # A file that several commits share is stored once, and is listed under the latest.
    distinct: dict[Path, CachedModel] = {}
    snapshots = cache_root().glob("models--*--*/snapshots/*")
    for snapshot in sorted(snapshots, key=lambda path: path.stat().st_mtime):
        repository = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
        for model in _models_of(repository, snapshot.name):
            distinct[model.path.resolve()] = model
    return sorted([*models, *distinct.values()], key=lambda model: (model.name.lower(), model.path))


def remove_model(name: str, *, keep_copies: bool = False, dry_run: bool = False) -> dict[Path, int]:
    """Delete "owner/name:TYPE", or all of "owner/name". Returns what goes, with its bytes.

    `keep_copies` deletes only what was downloaded. `dry_run` deletes nothing. A link that leads
    out of the caches is never followed.
    """
    repository, tag = split_tag(name)
    if not REPOSITORY.fullmatch(repository):
        raise ValueError(f"Only cached models are deleted, by names like owner/name; not {name}.")
    converted = [] if keep_copies else _copies_named(repository, tag)
    converted += [path for path in map(written_beside, converted) if path.exists()]
    doomed = {path: path.lstat().st_size for path in converted}
    folders = _folders_named(repository)
    cache = _scan(folders)
    if tag:
        files = [file for revision in _revisions(cache) for file in _files_tagged(revision, tag)]
        doomed |= _sizes(files)
    else:
        doomed |= {folder: _size_of(folder) for folder in folders}
    if not doomed:
        raise FileNotFoundError(f"No cached model is named {name}. `pyengine list` shows them.")
    if dry_run:
        return doomed
    for path in converted:
        path.unlink()
        with suppress(OSError):  # unless it has the copy of another type
            path.parent.rmdir()
    if tag:
        _delete_files(cache, files)
    else:
        _delete_repositories(cache, folders)
    return doomed


def _folders_named(repository: str) -> list[Path]:
    """The hub ignores case, so one repository may be cached under several spellings."""
    wanted = cache_folder(repository).name.lower()
    return [path for path in cache_root().glob("models--*") if path.name.lower() == wanted]


def _scan(folders: list[Path]) -> HFCacheInfo:
    """The hub's cache as if it had only these repositories: another may share a commit's hash."""
    from huggingface_hub import HFCacheInfo, scan_cache_dir

    names = {folder.name for folder in folders if not folder.is_symlink()}
    if not names:
        return HFCacheInfo(0, frozenset(), frozenset(), [])
    cache = scan_cache_dir(cache_root())
    return replace(cache, repos=frozenset(r for r in cache.repos if r.repo_path.name in names))


def _revisions(cache: HFCacheInfo) -> list[CachedRevisionInfo]:
    return [revision for repository in cache.repos for revision in repository.revisions]


def _models_of(repository: str, sha: str) -> Iterator[CachedModel]:
    commit = Commit.from_cache(repository, sha)
    if commit is None:
        return
    names = commit.sizes.keys() | file_sizes(commit.snapshot, "**/*").keys()
    held = list(filter(commit.holds, names))
    originals = weight_files([name for name in held if not is_gguf(name)])
    for file in [*originals, *filter(is_gguf, model_files(held))]:
        model = HubModel(commit, file)
        name = f"{repository}:{tag_of(file, names)}" if is_gguf(file) else repository
        try:
            parts = list(filter(commit.holds, model.parts()))
            stored_as = _type_of(model) if model.is_cached else "incomplete"
        except Error:
            parts = [file]
            stored_as = "unreadable"
        if parts:
            size = sum((commit.snapshot / part).stat().st_size for part in parts)
            yield CachedModel(name, stored_as, size, model.path)


def _type_of(model: HubModel) -> str:
    if is_gguf(model.file):
        return quantization_of(model.file) or "GGUF"
    if ".safetensors" not in model.file:  # the others may take seconds to open
        return model.file.removesuffix(INDEX_SUFFIX).rpartition(".")[2]
    counts: Counter[str] = Counter()
    with open_checkpoint(model.path) as checkpoint:
        for tensor in checkpoint.tensors.values():
            counts[tensor.dtype] += tensor.size
    return max(counts, key=counts.__getitem__, default="empty")


def _copies_named(repository: str, tag: str | None) -> list[Path]:
    return [
        copy.path
        for copy in copies.every_copy()
        if copy.repository.lower() == repository.lower()
        and (tag is None or copy.type == tag.upper())
        and _lies_in(copies.root(), copy.path)
    ]


def _files_tagged(revision: CachedRevisionInfo, tag: str) -> list[CachedFileInfo]:
    files = {f.file_path.relative_to(revision.snapshot_path).as_posix(): f for f in revision.files}
    parts = (part for name in tagged(files, tag) for part in split_names(name))
    return [files[part] for part in parts if part in files]


def _sizes(files: list[CachedFileInfo]) -> dict[Path, int]:
    """Of the files that share a blob, one counts for it."""
    blobs = {file.blob_path: file for file in files}
    sizes = {file.file_path: 0 for file in files}
    return sizes | {file.file_path: _stored_bytes(file.file_path) for file in blobs.values()}


def _size_of(folder: Path) -> int:
    if folder.is_symlink():
        return 0
    return sum(map(_stored_bytes, {path.resolve() for path in folder.rglob("*")}))


def _stored_bytes(path: Path) -> int:
    """What deleting a file of the hub's cache, and the blob behind it, frees at most."""
    return path.stat().st_size if path.is_file() and _lies_in(cache_root(), path.resolve()) else 0


def _delete_files(cache: HFCacheInfo, files: list[CachedFileInfo]) -> None:
    inside = (file for file in files if _lies_in(cache_root(), file.file_path))
    strategy = cache.delete_files(*inside)
    blobs = frozenset(blob for blob in strategy.blobs if _lies_in(cache_root(), blob))
    replace(strategy, blobs=blobs).execute()


def _delete_repositories(cache: HFCacheInfo, folders: list[Path]) -> None:
    cache.delete_revisions(*(each.commit_hash for each in _revisions(cache))).execute()
    for folder in folders:  # the hub's library passes over a repository that it finds damaged
        if folder.is_symlink():
            folder.unlink()
        elif folder.exists():
            shutil.rmtree(folder)


def _lies_in(root: Path, path: Path) -> bool:
    """Whether the entry itself does, wherever it may point."""
    return path.parent.resolve().is_relative_to(root.resolve())
