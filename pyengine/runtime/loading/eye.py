"""A model's vision half. It is checked, given memory and read only once a picture comes."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints import Checkpoint
from pyengine.conversion.recipes import recipe_named
from pyengine.conversion.to_mmproj import quantized_projector
from pyengine.native.graph import Floats
from pyengine.vision.encoder import Encoder
from pyengine.vision.family import Size
from pyengine.vision.projector import Projector

_PILLOW_BYTES = 12_000_000  # resident, measured on Linux


class Eye:
    def __init__(
        self,
        source: Checkpoint,
        projector: Projector,
        quantize: str | None,
        threads: int,
        reserve: Callable[[int, int], None],
    ) -> None:
        """`reserve` finds bytes for a picture, beside the state of so many tokens, or raises."""
        self._source = source
        self._stored = projector
        self._recipe = quantize and recipe_named(quantize)
        self._threads = threads
        self._reserve = reserve
        if self._recipe:
            projector = quantized_projector(projector, self._recipe, None)
        self.projector = projector
        self._encoder = planned = Encoder(projector, threads)
        self.cut = planned.cut
        self.token_grid = planned.token_grid
        files = [(file.name, file.size, file.modified) for file in source.files]
        self.identity = repr((files, quantize))

    def make_room(self, tile: Size, working_bytes: int, tokens: int) -> None:
        self._reserve(_PILLOW_BYTES + self._encoder.memory(tile) + working_bytes, tokens)

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """On the engine thread."""
        if self._recipe:
            quantized = quantized_projector(self._stored, self._recipe, self._threads)
            self._encoder = Encoder(quantized, self._threads)
            self._recipe = None
        rows = self._encoder.encode(tile)
        self._source.verify()  # nothing from a half-rewritten file may be used or kept
        return rows
