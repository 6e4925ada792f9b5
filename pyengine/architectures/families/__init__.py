"""One module for each family, named as GGUF names it, with _ for -.

A module defines `FAMILY`, and nothing else has to be told of it.
"""

import importlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import cast

from pyengine.architectures.family import Family
from pyengine.architectures.settings import unsupported
from pyengine.architectures.translation import ModelType


@cache
def names() -> list[str]:
    return sorted(path.stem.replace("_", "-") for path in Path(__file__).parent.glob("[a-z]*.py"))


def find(architecture: object) -> Family:
    if architecture not in names():
        raise unsupported("architecture", architecture, names())
    module = str(architecture).replace("-", "_")
    return cast(Family, importlib.import_module(f"{__name__}.{module}").FAMILY)


def model_types() -> Iterator[tuple[str, ModelType]]:
    """Each model type of the hub, with its architecture."""
    for architecture in names():
        for model_type in find(architecture).model_types:
            yield architecture, model_type
