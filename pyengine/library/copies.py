"""Hub models converted to GGUF, kept as OWNER/NAME[@REVISION]/COMMIT/NAME-TYPE.gguf."""

from __future__ import annotations

import logging
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from pyengine.checkpoints.writing import sweep

if TYPE_CHECKING:
    from pyengine.checkpoints.hub import HubModel

log = logging.getLogger(__name__)

PLACE = re.compile(r"([^/]+/([^/@]+))(?:@[^/]+)?/[0-9a-f]{40}/\2-(\w+)\.gguf")
# The one copy that version 0.1 made. It lies at the top, and its commit is unknown.
FIRST_COPY = ("HuggingFaceTB/SmolLM2-360M-Instruct", "Q8_0", "SmolLM2-360M-Instruct-Q8_0.gguf")


class Copy(NamedTuple):
    repository: str
    type: str
    path: Path


def root() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyengine"


def every_copy() -> list[Copy]:
    """Other files that someone has put there are none of ours."""
    copies = [
        Copy(place[1], place[3], path)
        for path in sorted(root().glob("*/*/*/*.gguf"))
        if (place := PLACE.fullmatch(path.relative_to(root()).as_posix()))
    ]
    repository, quantize, name = FIRST_COPY
    copies.append(Copy(repository, quantize, root() / name))
    return [copy for copy in copies if copy.path.is_file()]


def find(repository: str, revision: str | None, quantize: str | None) -> Path | None:
    """The copy of whichever commit `revision` stood for when it was made.

    Every use of a hub id comes here first, so this also sweeps.
    """
    sweep_all()
    if quantize is None:
        return None
    folder = _folder(repository, revision)
    is_main = folder == _folder(repository, None)
    for copy in every_copy():
        is_here = folder in copy.path.parents or (is_main and not has_commit(copy.path))
        if is_here and (copy.repository, copy.type) == (repository, quantize.upper()):
            return copy.path
    return None


def has_commit(path: Path) -> bool:
    return path.parent != root()


def path_of(model: HubModel, quantize: str) -> Path:
    """Where the copy of this very commit belongs."""
    commit = model.commit
    name = f"{model.name}-{quantize.upper()}.gguf"
    return _folder(commit.repository, commit.revision) / commit.sha / name


def make(model: HubModel, quantize: str, threads: int | None) -> Path:
    """Convert the model unless that is done. The copy replaces those of earlier commits."""
    path = path_of(model, quantize)
    if path.is_file():
        return path
    from filelock import FileLock

    folder = path.parents[1]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # workers that start together convert once between them
        if not path.is_file():
            _convert(model, path, quantize, threads)
        for earlier in set(folder.glob(f"*/{path.name}")) - {path}:
            with suppress(OSError):  # Windows deletes no file that is in use
                earlier.unlink()
    return path


def sweep_all() -> None:
    """Delete what killed conversions have left."""
    sweep(root())
    sweep(root(), within="*/*/*/")


def _folder(repository: str, revision: str | None) -> Path:
    suffix = "" if revision in (None, "main") else f"@{quote(str(revision), safe='')}"
    return root() / (repository + suffix)


def _convert(model: HubModel, path: Path, quantize: str, threads: int | None) -> None:
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    from pyengine.conversion import convert

    with model.open() as original:
        log.info("Converting %s, once, into %s", model.commit.repository, path)
        # A bar like those of the download: only on a terminal, and switched off with them.
        with tqdm(desc="Converting", unit="B", unit_scale=True, disable=None) as bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            convert(original, path, quantize=quantize, threads=threads, progress=show)
