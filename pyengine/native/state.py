"""What a sequence carries between steps, and how a step is told about it."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

Memory: TypeAlias = mmap.mmap | NDArray[np.uint8]


@dataclass(frozen=True)
class StateLayout:
    """The sizes of a sequence's state. The caller owns the memory; a size of 0 needs none.

    Page i holds the keys and values of positions i * PAGE_TOKENS and on, for all layers of its
    kind. A step writes only its own positions and ignores later ones, so full pages can be
    shared, a part-filled page can be copied, and to rewind is to step from an earlier position.
    Recurrent state starts as zeros and cannot be rewound.
    """

    page_bytes: int  # the layers that see every position
    window_page_bytes: int  # the layers that see a window
    window: int  # the longest window: position p reads back to p - window + 1
    recurrent_bytes: int


class Segment(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: Sequence[int]
    position: int  # of the first token
    wanted: int  # how many of the last tokens need outputs
    pages: Sequence[Memory] = ()
    window_pages: Sequence[Memory | None] = ()  # None where the window has passed
    recurrent: Memory | None = None
