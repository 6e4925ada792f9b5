"""What a sequence carries between steps, and how a step is told about it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from pyengine.native.graph import Floats
from pyengine.native.kernels import PAGE_TOKENS

Block: TypeAlias = Sized  # for an executor, writable memory
Integers: TypeAlias = NDArray[np.int32]


class StateKind(NamedTuple):
    """How some layers keep their state. All layers of one kind share the same blocks.

    A paged kind is a KV cache, whose block i holds the positions from i * PAGE_TOKENS on. A step
    writes only its own positions and ignores later ones, so full pages can be shared, a
    part-filled page can be copied, and to rewind is to step from an earlier position.

    Any other kind is recurrent: one block, which starts as zeros and cannot be rewound.
    """

    paged: bool
    window: int = 0  # if not 0, position p reads back only to p - window + 1

    def blocks_used(self, start: int, end: int) -> range:
        """The blocks that a step over the positions from `start` to `end` reads or writes."""
        if not self.paged:
            return range(1)
        first_key = max(0, start - self.window + 1) if self.window else 0
        return range(first_key // PAGE_TOKENS, -(-end // PAGE_TOKENS))


FULL_KV = StateKind(paged=True)
RECURRENT = StateKind(paged=False)


@dataclass(frozen=True)
class StateLayout:
    """The kinds of state that a plan has, and the size of each one's blocks."""

    block_bytes: Mapping[StateKind, int]

    @property
    def recurrent_bytes(self) -> int:
        return self.block_bytes.get(RECURRENT, 0)

    @property
    def keeps_every_position(self) -> bool:
        """Whether the state of a sequence also serves all shorter ones."""
        return self.block_bytes.keys() <= {FULL_KV}


class Segment(NamedTuple):
    """Consecutive tokens of one sequence. The caller owns the memory of its state."""

    tokens: Sequence[int]
    position: int  # of the first token, in the sequence and so in its KV cache
    wanted: int  # how many of the last tokens need outputs; in an encoder, of the first
    blocks: Mapping[StateKind, Sequence[Block | None]] = {}  # None where a window has passed
    # [tokens, 2]: the first position that each token attends to, and the end. A range holds the
    # token itself and ends within the segment. By default attention is causal.
    key_ranges: Integers | None = None
    # [tokens, axes]: what rope and a table of positions take. By default, the token's position.
    rope_positions: Integers | None = None
    # For `ops.substitute`: an index into `tokens`, and the rows of the tokens from there on.
    given_rows: Sequence[tuple[int, Floats]] = ()
    token_types: Sequence[int] = ()  # which text of a pair each token is of; by default the first
    precise: int | None = None  # how many of the first tokens `ops.linear` is precise for, or all
