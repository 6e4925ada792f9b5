"""Opening a model by its hub id, with nothing large fetched before it is known to run."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyengine.architectures import Network, describe, require_supported
from pyengine.checkpoints import (
    Check,
    Checkpoint,
    Source,
    Tensor,
    copies,
    is_hub_id,
    open_checkpoint,
)
from pyengine.checkpoints.choosing import Wanted, is_gguf, tagged
from pyengine.checkpoints.projectors import projector_among
from pyengine.checkpoints.sources import split_tag
from pyengine.errors import Error
from pyengine.text import load_tokenizer
from pyengine.vision.names import PROJECTOR_TYPES

if TYPE_CHECKING:
    from pyengine.checkpoints.hub import HubModel

log = logging.getLogger(__name__)

Overrides = Mapping[str, object] | None


def pull(
    source: str,
    *,
    file: str | None = None,
    revision: str | None = None,
    overrides: Overrides = None,
    threads: int | None = None,
) -> Path:
    """Fetch a model from the hub, or bring it up to date, and return the path of its file.

    "owner/name:Q4_K_M" is that GGUF of the repository, or else a copy converted from its weights.
    A model that cannot run, even with `overrides`, is refused before its weights are downloaded.
    """
    if not is_hub_id(source, file):
        raise ValueError(
            f'pull takes a hub id such as "owner/name", and {source} is taken for a local path.'
        )
    repository, tag = split_tag(source, file)
    copy = copies.find_copy(repository, revision, tag)
    if copy and not copies.has_commit(copy):
        return copy
    plan = partial(_plan, repository, revision, Wanted(file, tag), overrides)
    try:
        latest = plan(refresh=True)
    except ConnectionError:
        cached = copy or plan().fetch(None, threads)
        log.warning("Keeping the cached %s: the hub cannot be asked for a later one.", source)
        return cached
    if latest.model.is_cached:
        latest.model.download()  # which adds missing companions, and moves the branch on
    path = latest.fetch(partial(_require_runnable, overrides=overrides), threads)
    if projector_among(latest.model.commit.sizes, latest.model.file) and is_gguf(latest.model.file):
        with latest.model.open() as model:  # `load` leaves this until the first picture
            if model.projector and model.metadata.get("general.architecture") in PROJECTOR_TYPES:
                model.projector()
    return path


def open_model(
    source: Source,
    *,
    file: str | None = None,
    revision: str | None = None,
    overrides: Overrides = None,
    threads: int | None = None,
    check: Check | None = None,
) -> Checkpoint:
    """As `open_checkpoint`, but a type that the repository lacks is converted once and kept."""
    found = _resolve(source, file, revision, overrides)
    return found if isinstance(found, Checkpoint) else found.open(check, threads)


def open_headers(
    source: Source,
    *,
    file: str | None = None,
    revision: str | None = None,
    overrides: Overrides = None,
) -> Checkpoint:
    """What `open_model` would give, with stand-ins for any weights that are not here yet."""
    found = _resolve(source, file, revision, overrides)
    if isinstance(found, Checkpoint):
        return found
    return found.headers() or found.open(check=None, threads=None)


def kept_matrices(
    source: Source | Checkpoint,
    network: Network,
    quantize: str,
    *,
    file: str | None = None,
    revision: str | None = None,
    threads: int | None = None,
) -> tuple[Checkpoint | None, dict[str, Tensor]]:
    """For `quantize=` on a hub id: the kept copy, and its matrices that `network` can use as is.

    GGUF reorders the rows of some matrices, which changes sums in their last bits, and so replies.
    Those are left to be quantized in memory, as all are if no copy can be kept.
    """
    if not is_hub_id(source) or file is not None or split_tag(str(source))[1]:
        return None, {}
    from pyengine.architectures.export import as_gguf
    from pyengine.checkpoints.hub import locate
    from pyengine.conversion.recipes import matrix_types, recipe_named
    from pyengine.library.converting import make_copy

    model = locate(str(source), revision, Wanted())
    reordered = as_gguf(network).tensors
    types = {
        name: dtype
        for name, dtype in matrix_types(network, recipe_named(quantize)).items()
        if reordered.get(name) is network.tensors[name] and dtype != network.tensors[name].dtype
    }
    # A copy must not come to stand for a GGUF that the repository has itself.
    if not types or is_gguf(model.file) or tagged(model.commit.sizes, quantize):
        return None, {}
    try:
        copy = open_checkpoint(make_copy(model, quantize, threads))
    except (OSError, Error) as error:
        log.info("Quantizing %s in memory, because no copy can be kept: %s", source, error)
        return None, {}
    kept = (tensor for name, tensor in copy.tensors.items() if tensor.dtype == types.get(name))
    return copy, {tensor.name: tensor for tensor in kept}


class Download:
    """A model that runs as the hub has it."""

    def __init__(self, model: HubModel, overrides: Overrides) -> None:
        self.model = model
        self._overrides = overrides

    def headers(self) -> Checkpoint | None:
        """Those of the file that will be run. None if its container has no index."""
        if self.model.is_cached:
            return self.model.open()
        # The config refuses most models that cannot run, with no request for each of their shards.
        if self.model.companions():
            config = self.model.configuration()
            if "model_type" in config.metadata:
                require_supported(config, overrides=self._overrides)
        return self.model.headers()

    def fetch(self, check: Check | None, threads: int | None) -> Path:
        """Do what is left to get the file. `check` sees the headers first."""
        if not self.model.is_cached:
            self._inspect(check)
            self.model.download()
        return self.model.path

    def open(self, check: Check | None, threads: int | None) -> Checkpoint:
        self.fetch(check, threads)
        return self.model.open()

    def _inspect(self, check: Check | None) -> None:
        if (headers := self.headers()) and check:
            check(headers)


class Conversion(Download):
    """A model that runs as a copy, since its repository lacks the type that was named."""

    def __init__(self, model: HubModel, quantize: str) -> None:
        from pyengine.library.converting import require_convertible

        require_convertible(model.commit.repository, quantize)
        super().__init__(model, overrides=None)  # one load's overrides must not outlive it
        self._quantize = quantize

    def headers(self) -> Checkpoint | None:
        from pyengine.library.converting import converted_headers

        original = super().headers()
        return original and converted_headers(original, self._quantize)

    def fetch(self, check: Check | None, threads: int | None) -> Path:
        from pyengine.library.converting import copy_path, make_copy

        if not copies.is_sound(copy_path(self.model, self._quantize)):
            self._inspect(check)
        return make_copy(self.model, self._quantize, threads)

    def open(self, check: Check | None, threads: int | None) -> Checkpoint:
        return open_checkpoint(self.fetch(check, threads))


def _plan(
    repository: str,
    revision: str | None,
    wanted: Wanted,
    overrides: Overrides,
    *,
    refresh: bool = False,
) -> Download:
    from pyengine.checkpoints.hub import locate

    model = locate(repository, revision, wanted, refresh=refresh)
    if wanted.tag and not is_gguf(model.file):
        return Conversion(model, wanted.tag)
    return Download(model, overrides)


def _resolve(
    source: Source, file: str | None, revision: str | None, overrides: Overrides
) -> Checkpoint | Download:
    """A path or a kept copy opens at once, without the hub or its cache."""
    if not is_hub_id(source, file):
        return open_checkpoint(source, file=file, revision=revision)
    repository, tag = split_tag(str(source), file)
    if copy := copies.find_copy(repository, revision, tag):
        return open_checkpoint(copy)
    return _plan(repository, revision, Wanted(file, tag), overrides)


def _require_runnable(headers: Checkpoint, overrides: Overrides) -> None:
    in_gguf = headers.metadata.get("general.type") == "adapter"
    if not in_gguf and not any(".lora_" in name for name in headers.tensors):
        describe(headers, overrides=overrides)
        load_tokenizer(headers)
