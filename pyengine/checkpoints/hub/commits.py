"""One commit of a repository: the files that the hub lists for it, and those in the cache."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

from pyengine.checkpoints.files import is_inside
from pyengine.checkpoints.folders import file_sizes
from pyengine.checkpoints.hub.failures import explaining
from pyengine.checkpoints.writing import replacing

TIMEOUT_SECONDS = 10
# The hub's library lists a commit's files only in `hf download` and `snapshot_download`.
OUR_LISTINGS = ".pyengine"
LIBRARY_LISTINGS = "trees"


def cache_root() -> Path:
    # The library's own look-ups would import its HTTP client, which is slow to load.
    from huggingface_hub.constants import HF_HUB_CACHE

    return Path(HF_HUB_CACHE)


def cache_folder(repository: str) -> Path:
    return cache_root() / f"models--{repository.replace('/', '--')}"


@dataclass(frozen=True)
class Commit:
    repository: str
    revision: str | None
    """The branch, tag or commit that was asked for."""
    sha: str
    sizes: dict[str, int]
    """Of each file; 0 where it is unknown."""
    listed: bool
    """Whether `sizes` is the hub's whole list, or only what happens to be in the cache."""

    @classmethod
    def from_hub(cls, repository: str, revision: str | None) -> Commit:
        from huggingface_hub import model_info

        with explaining(repository, revision):
            info = model_info(
                repository, revision=revision, files_metadata=True, timeout=TIMEOUT_SECONDS
            )
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        safe = {name: size for name, size in sizes.items() if is_inside(name)}
        return cls(repository, revision, str(info.sha), safe, listed=True)

    @classmethod
    def from_cache(cls, repository: str, revision: str | None) -> Commit | None:
        folder = cache_folder(repository)
        reference = folder / "refs" / (revision or "main")
        sha = reference.read_text().strip() if reference.is_file() else revision
        if not sha or not (folder / "snapshots" / sha).is_dir():
            return None
        for listings in OUR_LISTINGS, LIBRARY_LISTINGS:
            with contextlib.suppress(OSError, ValueError, KeyError):
                names = json.loads((folder / listings / f"{sha}.json").read_bytes())["files"]
                return cls(repository, revision, sha, dict.fromkeys(names, 0), listed=True)
        return cls(
            repository, revision, sha, file_sizes(folder / "snapshots" / sha, "**/*"), listed=False
        )

    @classmethod
    def superseded(cls, repository: str) -> list[Commit]:
        """The cached commits that no branch or tag points to any more, the latest first."""
        folder = cache_folder(repository)
        current = {path.read_text().strip() for path in folder.glob("refs/**/*") if path.is_file()}
        snapshots = sorted(folder.glob("snapshots/*"), key=lambda path: -path.stat().st_mtime)
        commits = (cls.from_cache(repository, s.name) for s in snapshots if s.name not in current)
        return list(filter(None, commits))

    @property
    def snapshot(self) -> Path:
        return cache_folder(self.repository) / "snapshots" / self.sha

    def holds(self, name: str) -> bool:
        """Not if the hub says that the file has another size."""
        path = self.snapshot / name
        return path.is_file() and self.sizes.get(name, 0) in (0, path.stat().st_size)

    def fetch(self, name: str) -> Path:
        if self.holds(name):
            return self.snapshot / name
        from huggingface_hub import hf_hub_download

        with explaining(self.repository, self.sha):
            damaged = (self.snapshot / name).exists()
            path = hf_hub_download(self.repository, name, revision=self.sha, force_download=damaged)
        return Path(path)

    def record(self) -> None:
        """Note the list of files and point the revision here, to spare all later requests."""
        folder = cache_folder(self.repository)
        with replacing(folder / OUR_LISTINGS / f"{self.sha}.json") as stream:
            stream.write(json.dumps({"files": sorted(self.sizes)}).encode())
        if self.revision != self.sha:
            # Not through a temporary file, which the library would take for another branch.
            reference = folder / "refs" / (self.revision or "main")
            reference.parent.mkdir(parents=True, exist_ok=True)
            if not reference.is_file() or reference.read_text() != self.sha:
                reference.write_text(self.sha)

    def sweep(self) -> None:
        """Delete what killed downloads left, which the hub's library never takes up again."""
        from filelock import FileLock

        folder = cache_folder(self.repository)
        for path in folder.glob("blobs/*.*.incomplete"):
            lock = cache_root() / ".locks" / folder.name / f"{path.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), FileLock(lock, blocking=False):
                path.unlink()
