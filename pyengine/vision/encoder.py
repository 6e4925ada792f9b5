"""From a decoded picture to its tiles, and from a tile to the language model's rows."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine.native import Executor, Plan, Segment
from pyengine.native.graph import Floats, require
from pyengine.native.plan import FLOAT_BYTES
from pyengine.native.weights import copied_bytes
from pyengine.vision.family import Layout, Size, Tile
from pyengine.vision.projector import Projector
from pyengine.vision.resizing import resized
from pyengine.vision.tower import CHANNELS

if TYPE_CHECKING:
    from PIL.Image import Image

_FILTERS = 6  # that Pillow has


class _Passes(NamedTuple):
    """What encodes tiles of one size."""

    size: Size
    tower: Executor
    projector: Executor
    patches: Segment
    positions: Floats


class Encoder:
    """`encode` is for the engine thread."""

    def __init__(self, projector: Projector, threads: int) -> None:
        self.projector = projector
        self._threads = threads
        self._graph = projector.graph
        self._merge = projector.merge
        settings = projector.settings
        self._patch = settings.count("patch_size")
        self._filter = settings.count("resample", least=0, most=_FILTERS - 1)
        mean = settings.items("image_mean", CHANNELS)
        require(all(type(each) in (int, float) for each in mean), "image_mean holds no numbers")
        self._mean = np.array(mean, np.float32)[:, None, None]
        self._deviation = np.array(settings.numbers("image_std", CHANNELS), np.float32)[
            :, None, None
        ]
        self._passes: _Passes | None = None

    def token_grid(self, size: Size) -> tuple[int, int]:
        """The rows and columns of a tile's tokens."""
        width, height = size
        square = self._patch * self._merge
        require(min(size) >= square, f"a tile of {width}x{height} has no square of {square}")
        return height // square, width // square

    def cut(self, image: Image, layout: Layout) -> list[NDArray[np.uint8]]:
        """The pixels of each tile."""
        for size in layout.resizes:
            image = resized(image, size, self._filter, self._threads)
        return [np.asarray(self._part(image, tile)) for tile in layout.tiles]

    def encode(self, tile: NDArray[np.uint8]) -> Floats:
        size = (tile.shape[1], tile.shape[0])
        if self._passes is None or self._passes.size != size:
            self._passes = None  # to free the old buffers first
            self._passes = self._passes_for(size)
        passes = self._passes
        features = passes.tower.step([passes.patches], [self._patches(tile), passes.positions])
        tokens = len(passes.positions) // self._merge**2
        squares = [each.reshape(tokens, -1) for each in features]
        return np.hstack(passes.projector.step([Segment([0] * tokens, 0, tokens)], squares))

    def memory(self, size: Size) -> int:
        """The bytes of the weights, and of the work on a tile of this size."""
        weights = sum(tensor.nbytes for tensor in self.projector.tensors.values())
        total = weights + self._graph.position_table.nbytes
        for plan in self._plans(size):
            total += plan.scratch_bytes(plan.rows, plan.rows) + sum(map(copied_bytes, plan.weights))
            total += 2 * plan.rows * FLOAT_BYTES * sum(each.width for each in plan.inputs)
        return total

    def _part(self, image: Image, tile: Tile) -> Image:
        if tile.corner is None:
            return resized(image, tile.size, self._filter, self._threads)
        left, top = tile.corner
        width, height = tile.size
        return image.crop((left, top, left + width, top + height))

    def _plans(self, size: Size) -> tuple[Plan, Plan]:
        graph = self._graph
        rows, columns = self.token_grid(size)
        tokens = rows * columns
        inputs = [graph.pixels, graph.positions]
        tower = Plan(graph.features, inputs=inputs, rows=tokens * self._merge**2)
        return tower, Plan(graph.rows, inputs=graph.merged, rows=tokens)

    def _passes_for(self, size: Size) -> _Passes:
        rows, columns = (count * self._merge for count in self.token_grid(size))
        places = self._by_squares(np.indices((rows, columns), np.int32).transpose(1, 2, 0))
        table = _stretched(_stretched(self._graph.position_table, rows, 0), columns, 1)
        patches = Segment([0] * len(places), 0, len(places), rope_positions=places)
        tower, projector = (Executor(plan, self._threads) for plan in self._plans(size))
        return _Passes(size, tower, projector, patches, self._by_squares(table))

    def _patches(self, tile: NDArray[np.uint8]) -> Floats:
        """A row for each patch: its normalized pixels, one colour after the other."""
        patch = self._patch
        rows, columns = (n * self._merge for n in self.token_grid((tile.shape[1], tile.shape[0])))
        whole = tile[: rows * patch, : columns * patch]
        grid = whole.reshape(rows, patch, columns, patch, CHANNELS).transpose(0, 2, 4, 1, 3)
        pixels = self._by_squares(grid).reshape(-1, CHANNELS, patch, patch).astype(np.float32)
        pixels -= 255 * self._mean
        pixels *= 1 / (255 * self._deviation)
        return pixels.reshape(rows * columns, -1)

    def _by_squares(self, grid: NDArray[Any]) -> NDArray[Any]:
        """The cells of [rows, columns, ...] in a list, with those of each token side by side."""
        rows, columns = grid.shape[:2]
        merge = self._merge
        squares = grid.reshape(rows // merge, merge, columns // merge, merge, -1)
        return squares.swapaxes(1, 2).reshape(rows * columns, -1)


def _stretched(table: Floats, length: int, axis: int) -> Floats:
    """Interpolated linearly along an axis, whose first and last entries stay as they are."""
    last = table.shape[axis] - 1
    if length == last + 1:
        return table
    places = np.linspace(0, last, length)
    below = places.astype(np.intp)
    share = np.expand_dims(places - below, (1 - axis, 2)).astype(np.float32)
    above = np.minimum(below + 1, last)
    stretched: Floats = table.take(below, axis) * (1 - share) + table.take(above, axis) * share
    return stretched
