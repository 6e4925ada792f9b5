"""Finding the model that a hub id stands for, and opening it."""

from __future__ import annotations

import contextlib
import glob
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import partial
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.choosing import INDEX_SUFFIX, TOKENIZER_FILES, Wanted, choose, is_gguf
from pyengine.checkpoints.files import require_inside
from pyengine.checkpoints.folders import CONFIG, open_path, read_weight_map
from pyengine.checkpoints.gguf_reader import split_names
from pyengine.checkpoints.hub.commits import Commit
from pyengine.checkpoints.hub.failures import gist
from pyengine.checkpoints.projectors import projector_among
from pyengine.errors import ModelFileError

logger = logging.getLogger(__name__)

# Where a repository has several quantizations and none is named. The first is llama.cpp's too.
DEFAULT_TAGS = ("Q4_K_M", "Q4_K_XL", "Q4_K_S", "Q4_0", "Q5_K_M", "Q8_0")
COMPANIONS = (
    *TOKENIZER_FILES,
    "*config.json",
    "added_tokens.json",
    "chat_template.j*",
    "config_sentence_transformers.json",
    "merges.txt",
    "modules.json",
    "special_tokens_map.json",
    "additional_chat_templates/*.jinja",
    "vocab.txt",
    "[0-9]_*/config.json",
    "[0-9]_Dense/model.safetensors",
    "[0-9]_Dense/pytorch_model.bin",
)
SELF_CONTAINED = (".gguf", ".ggml", ".nemo")


def locate(
    repository: str, revision: str | None, wanted: Wanted, *, refresh: bool = False
) -> HubModel:
    """The cached model if there is one, else the hub's. `refresh` asks the hub in any case."""
    commit = None if refresh else Commit.from_cache(repository, revision)
    if commit and (cached := _cached_model(commit, wanted)):
        return _confirmed(cached, wanted)
    try:
        return _chosen(Commit.from_hub(repository, revision), wanted)
    except ConnectionError as error:
        # Fetching one file moves the cache's branch on, and leaves the others with the old commit.
        earlier = Commit.superseded(repository) if revision is None and not refresh else []
        for model in filter(None, (_cached_model(commit, wanted) for commit in earlier)):
            if is_gguf(model.file):
                cause = gist(error.__cause__ or error)
                logger.warning("Using an earlier commit of %s: %s", repository, cause)
                return model
        raise


@dataclass(frozen=True)
class HubModel:
    commit: Commit
    file: str
    """The weights or their index; "" for the tokenizer alone."""

    @property
    def name(self) -> str:
        return self.commit.repository.partition("/")[2]

    @property
    def path(self) -> Path:
        return self.commit.snapshot / self.file

    @property
    def is_cached(self) -> bool:
        if not self.file:
            return any(map(self.commit.holds, TOKENIZER_FILES))
        return self.commit.holds(self.file) and all(map(self.commit.holds, self.parts()))

    def parts(self) -> list[str]:
        """The files that hold the weights."""
        if not self.file.endswith(INDEX_SUFFIX):
            return split_names(self.file) if self.file else []
        shards = set(read_weight_map(self.commit.fetch(self.file)).values())
        return sorted(self._beside(shard) for shard in shards)

    def companions(self) -> list[str]:
        """The small files that may change replies."""
        if self.file.lower().endswith(SELF_CONTAINED):
            return []
        folder = PurePosixPath(glob.escape(self.file)).parent
        patterns = [str(folder / pattern) for pattern in COMPANIONS]
        return sorted(
            name
            for name in self.commit.sizes
            if any(fnmatch(name, each) and name.count("/") == each.count("/") for each in patterns)
        )

    def configuration(self) -> Checkpoint:
        """A checkpoint with no tensors, which fetches each companion when it is read."""
        checkpoint = Checkpoint(self.name, "folder", "hub", {}, {}, read_file=self._read_companion)
        return replace(checkpoint, metadata=checkpoint.read_json(CONFIG))

    def headers(self) -> Checkpoint | None:
        """The model with stand-ins for its tensors' values. None if its container has no index."""
        from pyengine.checkpoints.hub.headers import fetch_headers

        if self.file.lower().endswith(".nemo"):
            return None
        headers = fetch_headers(self.commit, self._listed_parts())
        if headers is None or headers.dialect != "hub":
            return headers and self._with_projector(headers)
        config = self.configuration().metadata or headers.metadata
        return replace(headers, name=self.name, metadata=config, read_file=self._read_companion)

    def open(self, check: Callable[[Checkpoint], object] | None = None) -> Checkpoint:
        """`check` sees the headers, and may raise, before any weights are downloaded."""
        if not self.is_cached:
            if check and self.file and (headers := self.headers()):
                check(headers)
            self.download()
        checkpoint = open_path(self.path, Wanted(weights=bool(self.file)))
        if checkpoint.dialect != "hub":
            return self._with_projector(checkpoint)
        # A folder's model is named after it, and this folder after a commit.
        return replace(checkpoint, name=self.name)

    def download(self) -> None:
        """All files come from one commit, even if the branch moves meanwhile."""
        parts = self._listed_parts()
        self.commit.sweep()
        if missing := [name for name in parts if not self.commit.holds(name)]:
            size = sum(self.commit.sizes[name] for name in missing)
            amount = f" ({size / 1e6:,.0f} MB)" if size else ""
            logger.info("Fetching %s of %s%s, once", self.file, self.commit.repository, amount)
        for name in self.companions() + parts:
            self.commit.fetch(name)
        with contextlib.suppress(OSError):  # a cache that is read-only serves all the same
            self.commit.record()  # last, so that a branch never leads to half a model

    def _with_projector(self, checkpoint: Checkpoint) -> Checkpoint:
        name = projector_among(self.commit.sizes, self.file) if is_gguf(self.file) else None
        return replace(checkpoint, projector=partial(self.commit.fetch, name) if name else None)

    def _listed_parts(self) -> list[str]:
        parts = self.parts()
        if absent := [name for name in parts if name not in self.commit.sizes]:
            raise ModelFileError(
                f"{self.commit.repository} is incomplete on the hub: it lacks {', '.join(absent)}."
            )
        return parts

    def _beside(self, name: str) -> str:
        return str(PurePosixPath(self.file).parent / name)

    def _read_companion(self, name: str) -> bytes | None:
        require_inside(self.commit.repository, name)
        name = self._beside(name)
        return self.commit.fetch(name).read_bytes() if name in self.commit.sizes else None


def _chosen(commit: Commit, wanted: Wanted) -> HubModel:
    return HubModel(commit, choose(commit.repository, commit.sizes, wanted, DEFAULT_TAGS))


def _cached_model(commit: Commit, wanted: Wanted) -> HubModel | None:
    """None also where the cache cannot tell which file is meant: the hub may know more."""
    with contextlib.suppress(FileNotFoundError, ValueError, ModelFileError):
        if (model := _chosen(commit, wanted)).is_cached:
            return model
    return None


def _confirmed(cached: HubModel, wanted: Wanted) -> HubModel:
    """Another program may have left out files that change replies, or the file that is meant."""
    commit = cached.commit
    if commit.listed:
        missing = [name for name in cached.companions() if not commit.holds(name)]
        doubt = f"it lacks {', '.join(missing)}" if missing else None
    else:
        named = cached.file == wanted.file and cached.file.lower().endswith(SELF_CONTAINED)
        doubt = None if named else "it may be incomplete"
    if not doubt:
        return cached
    try:
        listed = Commit.from_hub(commit.repository, commit.sha)
        model = _chosen(replace(listed, revision=commit.revision), wanted)
        if model.is_cached:
            model.download()
    except OSError as error:
        cause = gist(error.__cause__ or error)
        logger.warning("Using the cached %s, although %s: %s", commit.repository, doubt, cause)
        return cached
    return model
