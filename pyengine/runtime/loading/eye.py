"""A model's vision half. It is checked, given memory and read only once a picture comes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints import Checkpoint
from pyengine.conversion.recipes import recipe_named
from pyengine.conversion.to_mmproj import quantized_projector
from pyengine.native.graph import Floats
from pyengine.runtime.engine import engine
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
        reserve: Callable[[int, int], None] | None,
    ) -> None:
        """`reserve` takes bytes from a memory_limit, and must leave room for so many tokens."""
        self._source = source
        self._stored = projector
        self._recipe = quantize and recipe_named(quantize)
        self._threads = threads
        self._reserve = reserve
        self._reserved = 0
        if self._recipe:
            projector = quantized_projector(projector, self._recipe, None)
        self.projector = projector
        self._encoder = planned = Encoder(projector, threads)
        self.cut = planned.cut
        self.token_grid = planned.token_grid
        files = [(file.name, file.size, file.modified) for file in source.files]
        self.identity = repr((files, quantize))

    def make_room(self, tile: Size, working_bytes: int, tokens: int) -> None:
        """What the largest picture so far has needed stays set aside."""
        if self._reserve:
            needed = _PILLOW_BYTES + self._encoder.memory(tile) + working_bytes
            engine.call(partial(self._raise_reserve, self._reserve, needed, tokens))

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        """On the engine thread."""
        if self._recipe:
            quantized = quantized_projector(self._stored, self._recipe, self._threads)
            self._encoder = Encoder(quantized, self._threads)
            self._recipe = None
        rows = self._encoder.encode(tile)
        self._source.verify()  # nothing from a half-rewritten file may be used or kept
        return rows

    def _raise_reserve(self, reserve: Callable[[int, int], None], needed: int, tokens: int) -> None:
        if needed > self._reserved:
            reserve(needed - self._reserved, tokens)
            self._reserved = needed
