"""Writing a model out: one that is loaded, or one from any source."""

import logging
from collections.abc import Mapping
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pyengine.architectures import LoraSource, Network, describe
from pyengine.checkpoints import Checkpoint, Source, as_language_model, open_checkpoint
from pyengine.checkpoints.projectors import written_beside
from pyengine.checkpoints.writing import replacing
from pyengine.conversion.output import (
    Progress,
    destination,
    new_companions,
    write_weights,
)
from pyengine.conversion.recipes import Recipe, recipe_named
from pyengine.conversion.to_gguf import gguf_layout
from pyengine.errors import Error, UnsupportedModelError
from pyengine.native.threads import default_threads
from pyengine.text import EndTokens, Tokenizer, load_tokenizer
from pyengine.vision.finding import Tower

log = logging.getLogger(__name__)


def convert(
    source: Source | Checkpoint,
    out: Source,
    *,
    quantize: str | None = None,
    file: str | None = None,
    revision: str | None = None,
    tokenizer: Source | None = None,
    chat_template: str | None = None,
    eos: EndTokens | None = None,
    lora: LoraSource | None = None,
    projector: Source | None = None,
    overrides: Mapping[str, Any] | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write a model of any container as one GGUF file, and return its path.

    `quantize` is one of `QUANTIZE_TYPES`; without it, matrices keep their types. The keywords
    that `load` also has mean the same, and the file keeps their effect: `lora` is merged in.
    A model that sees gets a second file beside it, whose name starts with "mmproj-".
    An `out` that ends in .safetensors gets that format, with a config and a tokenizer beside it.
    `progress` is called with the bytes written so far and their total.
    """
    if quantize is not None:
        recipe_named(quantize)  # before anything is downloaded
    with ExitStack() as opened:
        if not isinstance(source, Checkpoint):
            check = partial(describe, overrides=overrides)  # of the headers, before any download
            found = open_checkpoint(source, file=file, revision=revision, check=check)
            source = opened.enter_context(found)
        elif file is not None or revision is not None:
            raise ValueError("`file` and `revision` do not apply to a checkpoint that is open.")
        checkpoint = as_language_model(source)
        vocabulary = checkpoint if tokenizer is None else tokenizer
        network = describe(checkpoint, overrides=overrides, lora=lora)
        return save(
            network,
            load_tokenizer(vocabulary, eos=eos, model=checkpoint),
            checkpoint,
            out,
            quantize=quantize,
            chat_template=chat_template,
            threads=threads,
            progress=progress,
            tower=opened.enter_context(Tower(source, network, projector, lora)),
        )


def save(
    network: Network,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    out: Source,
    *,
    quantize: str | None = None,
    chat_template: str | None = None,
    threads: int | None = None,
    progress: Progress | None = None,
    tower: Tower | None = None,
) -> Path:
    """Write `network`, which was read from `checkpoint`, as `convert` does."""
    recipe = None if quantize is None else recipe_named(quantize)
    threads = default_threads() if threads is None else threads
    if not isinstance(threads, int) or threads < 1:
        raise ValueError(f"threads must be a whole number from 1, not {threads!r}.")
    if chat_template is not None:
        tokenizer = copy(tokenizer)
        templates = {"default": chat_template}
        tokenizer.vocabulary = replace(tokenizer.vocabulary, templates=templates)
    path = destination(out, checkpoint)
    if path.suffix.lower() == ".safetensors":
        from pyengine.conversion.to_hub import hub_layout

        layout = hub_layout(network, tokenizer, checkpoint, recipe)
    else:
        layout = gguf_layout(network, tokenizer, checkpoint, recipe)
    companions = new_companions(path.parent, layout.companions)
    if network.assumed:
        guesses = ", ".join(sorted(network.assumed))
        log.warning(
            "%s will state these guesses as facts; overrides can set them: %s", path, guesses
        )
    with replacing(path) as stream:
        write_weights(stream, layout, threads, progress)
        checkpoint.verify()  # or the file could hold parts of two models
        for companion, content in companions.items():
            with replacing(companion) as beside:
                beside.write(content)
        if tower and tower.exists:  # before the model takes its name, so that it never lacks this
            _save_tower(tower, path, recipe, threads)
    return path


def _save_tower(tower: Tower, model: Path, recipe: Recipe | None, threads: int) -> None:
    from pyengine.conversion.to_mmproj import mmproj_layout

    try:
        if model.suffix.lower() == ".safetensors":
            raise UnsupportedModelError("only a GGUF can be written with its vision half.")
        source, projector = tower.require()
    except Error as error:
        log.warning("%s will take text alone: %s", model, error)
        return
    with replacing(destination(written_beside(model), source)) as stream:
        write_weights(stream, mmproj_layout(projector, model.stem, recipe), threads, None)
        source.verify()
