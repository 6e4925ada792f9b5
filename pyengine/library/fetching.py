"""Opening a model by its hub id, with nothing large fetched before it is known to run."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from pyengine.architectures import Network, describe, require_supported
from pyengine.architectures.export import as_gguf
from pyengine.checkpoints import (
    Check,
    Checkpoint,
    Source,
    Tensor,
    as_language_model,
    gguf_reader,
    is_hub_id,
    open_checkpoint,
)
from pyengine.checkpoints.choosing import Wanted, is_gguf, tagged
from pyengine.checkpoints.files import MappedFile
from pyengine.checkpoints.sources import split_tag
from pyengine.errors import UnsupportedModelError
from pyengine.library import copies
from pyengine.text import load_tokenizer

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
    copy = copies.find(repository, revision, tag)
    if copy and not copies.has_commit(copy):
        return copy
    request = partial(Request, repository, revision, Wanted(file, tag), overrides)
    try:
        latest = request(refresh=True)
    except ConnectionError:
        cached = copy or request().fetch(None, threads)
        log.warning("Keeping the cached %s: the hub cannot be asked for a later one.", source)
        return cached
    return latest.fetch(partial(_require_runnable, overrides=overrides), threads)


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
    if isinstance(found, Checkpoint):
        return found
    path = found.fetch(check, threads)
    return open_checkpoint(path) if found.conversion else found.model.open()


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
    if found.model.is_cached and not found.conversion:
        return found.model.open()
    return found.headers() or open_model(source, file=file, revision=revision)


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
        copy = open_checkpoint(copies.make(model, quantize, threads))
    except (OSError, UnsupportedModelError) as error:
        log.info("Quantizing %s in memory, because no copy can be kept: %s", source, error)
        return None, {}
    kept = (tensor for name, tensor in copy.tensors.items() if tensor.dtype == types.get(name))
    return copy, {tensor.name: tensor for tensor in kept}


class Request:
    """A model on the hub, and the type to convert it to if the repository lacks the one named."""

    def __init__(
        self,
        repository: str,
        revision: str | None,
        wanted: Wanted,
        overrides: Overrides,
        *,
        refresh: bool = False,
    ) -> None:
        from pyengine.checkpoints.hub import locate

        self.model: HubModel = locate(repository, revision, wanted, refresh=refresh)
        self.conversion = None if is_gguf(self.model.file) else wanted.tag
        self._overrides = overrides
        self._refresh = refresh
        if self.conversion:
            _require_convertible(repository, self.conversion)

    def headers(self) -> Checkpoint | None:
        """Those of the file that will be run. None if the container has no index."""
        model = self.model
        if model.is_cached and self.conversion:
            with model.open() as original:
                return _converted_headers(original, self.conversion)
        # The config refuses most models that cannot run, with no request for each of their shards.
        if model.companions():
            config = model.configuration()
            if "model_type" in config.metadata:
                require_supported(config, overrides=self._overrides)
        headers = model.headers()
        if headers and self.conversion:
            return _converted_headers(headers, self.conversion)
        return headers

    def fetch(self, check: Check | None, threads: int | None) -> Path:
        """Do what is left of downloading and converting. `check` sees the headers first."""
        model = self.model
        if self.conversion and (copy := copies.path_of(model, self.conversion)).is_file():
            return copy
        if (self.conversion or not model.is_cached) and (headers := self.headers()) and check:
            check(headers)
        if self._refresh or not model.is_cached:
            model.download()
        return copies.make(model, self.conversion, threads) if self.conversion else model.path


def _resolve(
    source: Source, file: str | None, revision: str | None, overrides: Overrides
) -> Checkpoint | Request:
    """A path or a kept copy opens at once, without the hub or its cache."""
    if not is_hub_id(source, file):
        return open_checkpoint(source, file=file, revision=revision)
    repository, tag = split_tag(str(source), file)
    if copy := copies.find(repository, revision, tag):
        return open_checkpoint(copy)
    return Request(repository, revision, Wanted(file, tag), overrides)


def _require_convertible(repository: str, tag: str) -> None:
    from pyengine.conversion import QUANTIZE_TYPES

    if tag.upper() not in QUANTIZE_TYPES:
        raise ValueError(
            f"{repository} has no {tag} file, and its weights can be converted only to "
            f"{', '.join(QUANTIZE_TYPES)}. A branch or commit is named with `revision`."
        )


def _require_runnable(headers: Checkpoint, overrides: Overrides) -> None:
    in_gguf = headers.metadata.get("general.type") == "adapter"
    if not in_gguf and not any(".lora_" in name for name in headers.tensors):
        describe(headers, overrides=overrides)
        load_tokenizer(headers)


def _converted_headers(original: Checkpoint, quantize: str) -> Checkpoint:
    from pyengine.conversion.recipes import recipe_named
    from pyengine.conversion.to_gguf import gguf_layout

    checkpoint = as_language_model(original)
    network = describe(checkpoint)
    layout = gguf_layout(network, load_tokenizer(checkpoint), checkpoint, recipe_named(quantize))
    name = f"{original.name}-{quantize.upper()}"
    with tempfile.TemporaryFile() as spool:
        spool.write(layout.header)
        spool.flush()
        return replace(gguf_reader.read_header(MappedFile(name, spool).whole), name=name)
