"""Where converted hub models are kept: OWNER/NAME[@REVISION]/COMMIT/NAME-TYPE.gguf."""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from pyengine.checkpoints.containers import read_container
from pyengine.checkpoints.writing import sweep
from pyengine.errors import ModelFileError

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


def find_copy(repository: str, revision: str | None, quantize: str | None) -> Path | None:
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
        is_named = (copy.repository, copy.type) == (repository, quantize.upper())
        if is_here and is_named and is_sound(copy.path):
            return copy.path
    return None


def has_commit(path: Path) -> bool:
    return path.parent != root()


def path_of(repository: str, revision: str | None, commit: str, quantize: str) -> Path:
    name = f"{repository.partition('/')[2]}-{quantize.upper()}.gguf"
    return _folder(repository, revision) / commit / name


def is_sound(path: Path) -> bool:
    """A copy that has been cut short, say on its way to this device, is made again."""
    try:
        read_container(path).close()
    except (FileNotFoundError, ModelFileError):
        return False
    return True


def sweep_all() -> None:
    """Delete what killed conversions have left."""
    sweep(root())
    sweep(root(), within="*/*/*/")


def _folder(repository: str, revision: str | None) -> Path:
    suffix = "" if revision in (None, "main") else f"@{quote(str(revision), safe='')}"
    return root() / (repository + suffix)
