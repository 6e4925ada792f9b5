"""Which mmproj file belongs to a GGUF. Only their names tell, so a doubt means none."""

import re
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from pyengine.checkpoints.choosing import (
    QUANTIZATION,
    RECIPE_WORDS,
    is_gguf,
    model_files,
    quantization_of,
    unsplit,
)

_PREFERRED_TYPES = ("Q8_0", "F16", "BF16")


def written_beside(model: Path) -> Path:
    """Where `convert` puts the projector."""
    return model.with_name(f"mmproj-{model.name}")


def projector_among(names: Collection[str], model: str) -> str | None:
    """The one that is named after the model or, if there is one model alone, whichever it has."""
    ggufs = sorted(filter(is_gguf, names))
    projectors = [name for name in ggufs if "mmproj" in name.lower() and name != model]
    if not projectors:
        return None
    found = [name for name in projectors if _title(name) == _title(model)]
    if not found and all(
        len(set(map(_title, kind))) == 1 for kind in (projectors, model_files(ggufs))
    ):
        found = projectors
    types = [quantization_of(model), *_PREFERRED_TYPES]

    def rank(name: str) -> tuple[bool, int]:
        stated = quantization_of(name)
        is_written_beside = PurePosixPath(name).name == written_beside(Path(model)).name
        return not is_written_beside, types.index(stated) if stated in types else len(types)

    return min(found, key=rank, default=None)


def _title(name: str) -> tuple[str, ...]:
    """The words of a file's name that say which model it is."""
    stem = QUANTIZATION.sub("", PurePosixPath(unsplit(name)).stem).lower()
    others = {"", "mmproj", "model", *RECIPE_WORDS}
    return tuple(word for word in re.split(r"[-._ ]", stem) if word not in others)
