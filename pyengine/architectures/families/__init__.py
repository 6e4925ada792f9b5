"""One module for each family, named as GGUF names it.

A module has a `Model`, which says how its forward pass differs from a relative's, and a `Hub`,
which says the same of its config and tensor names. Nothing else has to be told of it.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Protocol, cast

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.settings import unsupported
from pyengine.architectures.translation import Translation


class Family(Protocol):
    Model: type[Decoder]
    Hub: type[Translation]


def names() -> list[str]:
    return sorted(path.stem for path in Path(__file__).parent.glob("[a-z]*.py"))


def find(architecture: object) -> Family:
    if architecture not in names():
        raise unsupported("architecture", architecture, names())
    return cast(Family, importlib.import_module(f"{__name__}.{architecture}"))


def translations() -> Iterator[tuple[str, type[Translation]]]:
    """Each model type of the hub, with its architecture. A family may serve several."""
    for architecture in names():
        for name, member in vars(find(architecture)).items():
            if name.endswith("Hub"):
                yield architecture, member
