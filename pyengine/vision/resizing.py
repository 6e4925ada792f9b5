"""Pillow's resizing on several threads, with the same result to the bit."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TYPE_CHECKING

from pyengine.vision.family import Size

if TYPE_CHECKING:
    from PIL.Image import Image

_SHORTEST_SHARED_SIDE = 256
_TALLEST_RATIO = 100  # Pillow may take the passes of a taller picture in the other order


def resized(image: Image, size: Size, resample: int, threads: int) -> Image:
    """Pillow filters each row, rounds, and then filters each column, so strips are independent."""
    is_small = min(*image.size, *size) < _SHORTEST_SHARED_SIDE
    if threads == 1 or is_small or image.height > _TALLEST_RATIO * image.width:
        return image.resize(size, resample)
    for axis, length in enumerate(size):
        if image.size[axis] != length:
            image = _stretched(image, axis, length, resample, threads)
    return image


def _stretched(image: Image, axis: int, length: int, resample: int, threads: int) -> Image:
    from PIL.Image import new

    def point(along: int, across: int) -> tuple[int, int]:
        return (along, across) if axis == 0 else (across, along)

    def stretch_strip(start: int, stop: int) -> None:
        strip = image.crop((*point(0, start), *point(image.size[axis], stop)))
        result.paste(strip.resize(point(length, stop - start), resample), point(0, start))

    breadth = image.size[1 - axis]
    result = new(image.mode, point(length, breadth), None)
    # Narrow strips stay in the cache between their copies.
    edges = [*range(0, breadth, _SHORTEST_SHARED_SIDE), breadth]
    with ThreadPoolExecutor(threads, "pyengine-resize") as pool:
        list(pool.map(stretch_strip, *zip(*pairwise(edges), strict=True)))
    return result
