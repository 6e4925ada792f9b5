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
    """The one that is named after the model. Beside one model alone, a vaguer name will do."""
    ggufs = sorted(filter(is_gguf, names))
    projectors = [name for name in ggufs if "mmproj" in name.lower() and name != model]
    if not projectors:
        return None
    title = _title(model)
    found = [name for name in projectors if _title(name) == title]
    if not found and all(_title(name) == title for name in model_files(ggufs)):
        found = [name for name in projectors if _title(name) < title or title < _title(name)]
        if len(set(map(_title, found))) > 1:
            return None
    types = [quantization_of(model), *_PREFERRED_TYPES]

    def rank(name: str) -> tuple[bool, int]:
        stated = quantization_of(name)
        is_written_beside = PurePosixPath(name).name == written_beside(Path(model)).name
        return not is_written_beside, types.index(stated) if stated in types else len(types)

    return min(found, key=rank, default=None)


def _title(name: str) -> frozenset[str]:
    """The words of a file's name that say which model it is."""
    stem = QUANTIZATION.sub("", PurePosixPath(unsplit(name)).stem).lower()
    others = {"", "mmproj", "model", *RECIPE_WORDS}
    return frozenset(re.split(r"[-_ ]|(?<!\d)\.|\.(?!\d)", stem)) - others
