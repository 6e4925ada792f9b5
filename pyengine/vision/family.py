"""What a family of vision models states: only how it differs from the plain tower."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys
from pyengine.checkpoints import Tensor
from pyengine.native.graph import Value

Size: TypeAlias = tuple[int, int]  # width and height, in pixels

# Pillow's numbers for its filters, which processors' configs use too.
LANCZOS = 1
BILINEAR = 2
BICUBIC = 3


class Tile(NamedTuple):
    """What the tower sees at once."""

    size: Size
    corner: tuple[int, int] | None = None  # of a part of the picture; None is all of it, resized


class Layout(NamedTuple):
    """How one picture enters a prompt."""

    parts: list[str | Tile]  # a string may spell control tokens
    resizes: tuple[Size, ...] = ()  # what the picture goes through before tiles are taken

    @property
    def tiles(self) -> list[Tile]:
        return [part for part in self.parts if isinstance(part, Tile)]


class Family(NamedTuple):
    """Keys are those of an mmproj file, without "clip.vision."."""

    title: str
    projector_type: str  # llama.cpp's name
    model_types: tuple[str, ...]  # the hub's
    marker: str  # what its chat template writes for a picture
    placeholder: str  # the token that a row of a picture takes the place of
    merge_key: str  # a square of patches with this side becomes one token
    defaults: Keys
    layout: Callable[[Settings, Size, bool], Layout]  # True asks for the fewest tokens
    project: Callable[[Value, Scope], Value]  # from a square's patches, side by side, to its row
    hub_keys: Callable[[Settings, Settings], Keys]  # from the config and the image processor's
    names: Mapping[str, str]  # patterns for the hub's and Ollama's tensor names, then llama.cpp's
    imported: Callable[[dict[str, Tensor], Settings, bool], None] = lambda tensors, keys, hub: None
    """Mends the renamed tensors in place. True says that they are the hub's, not Ollama's."""
    rope: bool = False  # tower and language model both turn by a patch's row and column
    bidirectional: bool = False  # in the language model, a picture's tokens see each other
