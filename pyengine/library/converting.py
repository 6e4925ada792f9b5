"""Making the copy of a hub model in another type, and foreseeing what it will be."""

import logging
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pyengine.architectures import describe
from pyengine.checkpoints import Checkpoint, as_language_model, copies, gguf_reader
from pyengine.checkpoints.files import MappedFile
from pyengine.checkpoints.hub import HubModel
from pyengine.checkpoints.projectors import written_beside
from pyengine.conversion import QUANTIZE_TYPES, convert
from pyengine.conversion.recipes import recipe_named
from pyengine.conversion.to_gguf import gguf_layout
from pyengine.text import load_tokenizer
from pyengine.vision.finding import Tower

log = logging.getLogger(__name__)


def require_convertible(repository: str, tag: str) -> None:
    if tag.upper() not in QUANTIZE_TYPES:
        raise ValueError(
            f"{repository} has no {tag} file, and its weights can be converted only to "
            f"{', '.join(QUANTIZE_TYPES)}. A branch or commit is named with `revision`."
        )


def converted_headers(original: Checkpoint, quantize: str) -> Checkpoint:
    checkpoint = as_language_model(original)
    network = describe(checkpoint)
    layout = gguf_layout(network, load_tokenizer(checkpoint), checkpoint, recipe_named(quantize))
    name = f"{original.name}-{quantize.upper()}"
    with tempfile.TemporaryFile() as spool:
        spool.write(layout.header)
        spool.flush()
        headers = gguf_reader.read_header(MappedFile(name, spool).whole)
    # The copy will have its projector beside it. Headers are only asked whether there is one.
    sees = Tower(original, network, None, None).exists
    return replace(headers, name=name, projector=Path if sees else None)


def copy_path(model: HubModel, quantize: str) -> Path:
    commit = model.commit
    return copies.path_of(commit.repository, commit.revision, commit.sha, quantize)


def make_copy(model: HubModel, quantize: str, threads: int | None) -> Path:
    """Convert the model unless that is done. The copy replaces those of earlier commits."""
    path = copy_path(model, quantize)
    if copies.is_sound(path):
        return path
    from filelock import FileLock

    folder = path.parents[1]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # workers that start together convert once between them
        if not copies.is_sound(path):
            _convert(model, path, quantize, threads)
        for earlier in set(folder.glob(f"*/{path.name}")) - {path}:
            with suppress(OSError):  # Windows deletes no file that is in use
                earlier.unlink()
                written_beside(earlier).unlink(missing_ok=True)
    return path


def _convert(model: HubModel, path: Path, quantize: str, threads: int | None) -> None:
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    with model.open() as original:
        log.info("Converting %s, once, into %s", model.commit.repository, path)
        # A bar like those of the download: only on a terminal, and switched off with them.
        bar = tqdm(desc="Converting", unit="B", unit_scale=True, disable=None)  # type: ignore[no-untyped-call]
        with bar:

            def show(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n)

            convert(original, path, quantize=quantize, threads=threads, progress=show)
