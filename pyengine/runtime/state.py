"""The memory that a sequence carries between steps: pages of keys and values, recurrent state."""

from __future__ import annotations

import errno
import mmap as system
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import mmap
from typing import NamedTuple, Protocol, TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pyengine.native import PAGE_TOKENS, Segment, StateKind, StateLayout
from pyengine.native.state import RECURRENT, Block

# For each position of a sequence, what decides its state. For text that is the token's id.
CacheKeys: TypeAlias = NDArray[np.int64]

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23  # which Python does not name


def state_bytes(layout: StateLayout, length: int, rows: int) -> int:
    """The most that a sequence holds on its way to `length` tokens, in steps of `rows`.

    That counts one spare block of each kind, for the moment when a shared one is copied.
    """
    total = 0
    for kind, size in layout.block_bytes.items():
        count = len(kind.blocks_used(0, length))
        if kind.window:  # it may begin and end inside a page
            count = min(count, len(kind.blocks_used(0, kind.window + rows)) + 1)
        total += (count + 1) * size
    return total


def map_block(size: int) -> mmap:
    """Private, so a forked child has its own; unmapped when freed, so the system gets it back."""
    if sys.platform != "linux":
        return mmap(-1, size, access=system.ACCESS_COPY)
    # Attention reads huge pages a tenth faster. Linux aligns only a whole number of them.
    block = mmap(-1, size + -size % _HUGE_PAGE, flags=system.MAP_PRIVATE)
    block.resize(size)
    # A block is soon written all over, and one call is cheaper than hundreds of page faults.
    for advice in (system.MADV_HUGEPAGE, _MADV_POPULATE_WRITE):
        with suppress(OSError):  # not every kernel takes it
            block.madvise(advice)
    return block


class Allocator(Protocol):
    """Where blocks of state live. A block is freed once nothing refers to it."""

    def allocate(self, size: int) -> Block:
        """Zeros, or OSError."""

    def copy(self, source: Block, target: Block) -> None: ...


class LocalAllocator:
    """Blocks in this process's memory."""

    def allocate(self, size: int) -> Block:
        return map_block(size)

    def copy(self, source: Block, target: Block) -> None:
        memory_of(target)[:] = memory_of(source)


def memory_of(block: Block | None) -> mmap:
    assert isinstance(block, mmap), "the block is not in this process"
    return block


class Pool:
    """Hands out zeroed blocks within a limit."""

    def __init__(self, limit: float, reclaim: Callable[[], bool], allocator: Allocator) -> None:
        """`reclaim` lets go of something that is not essential, or returns False."""
        self.limit = limit
        self.held_elsewhere: Callable[[], float] = lambda: 0  # bytes that count against the limit
        self._reclaim = reclaim
        self.allocator = allocator
        self._blocks: defaultdict[int, WeakSet[Block]] = defaultdict(WeakSet)

    @property
    def used(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    @property
    def capacity(self) -> float:
        """The most that all blocks together may take at present."""
        return self.limit - self.held_elsewhere()

    def allocate(self, size: int) -> Block:
        while True:
            try:
                if self.used + size > self.capacity:
                    raise OSError(errno.ENOMEM, "memory_limit is reached")
                block = self.allocator.allocate(size)
            except OSError:
                if not self._reclaim():
                    raise
            else:
                self._blocks[size].add(block)
                return block

    def shrink(self, size: int) -> None:
        self.limit -= size
        while self.used > self.capacity and self._reclaim():
            pass

    def copy(self, source: Block, spare: Block | None = None) -> Block:
        """Into `spare` if there is one, which saves mapping a new block."""
        target = spare or self.allocate(len(source))
        self.allocator.copy(source, target)
        return target


@dataclass(frozen=True, eq=False)
class Prefix:
    """A sequence's state after `keys`. It serves every length from `shortest` to its own."""

    keys: CacheKeys
    shortest: int
    blocks: Mapping[StateKind, Sequence[Block | None]]

    @property
    def held(self) -> set[Block]:
        return {block for blocks in self.blocks.values() for block in blocks if block}


class _Mark(NamedTuple):
    """A length that a state can go back to, with the recurrent state at that length."""

    length: int
    recurrent: Block | None = None


class State:
    """The state of the first `length` tokens of a sequence.

    It shares blocks with prefixes, and copies one only when a step is about to write to it.
    """

    def __init__(self, layout: StateLayout, pool: Pool) -> None:
        self.layout = layout
        self._pool = pool
        self.clear()

    @property
    def length(self) -> int:
        return self._length

    def clear(self) -> None:
        self.blocks: dict[StateKind, list[Block | None]] = {
            kind: [] for kind in self.layout.block_bytes
        }
        self._length = 0
        self._shared_length = 0  # prefixes may read the positions below it
        self._copy_on_write: set[Block] = set()
        self._before_guesses: _Mark | None = None
        self._bookmark: _Mark | None = None
        self._spare: Block | None = None  # for the next copy of the recurrent state

    # Sharing

    def resume(self, prefix: Prefix, length: int) -> None:
        self.clear()
        self.blocks = {kind: list(blocks) for kind, blocks in prefix.blocks.items()}
        self._shared_length = length
        self._cut(length)

    def snapshot(self, keys: CacheKeys) -> Prefix:
        """The sequence may go on filling its last page: the prefix ignores later positions."""
        shortest = 0
        kept = {}
        for kind, blocks in self.blocks.items():
            kept[kind] = blocks[: kind.blocks_used(0, self._length).stop]
            if passed := blocks.count(None):
                shortest = max(shortest, passed * PAGE_TOKENS + kind.window - 1)
        if recurrent := self._recurrent:
            shortest = self._length
            self._copy_on_write.add(recurrent)
        self._shared_length = max(self._shared_length, self._length)
        return Prefix(keys[: self._length], shortest, kept)

    # Going forward

    def segment(self, tokens: Sequence[int], wanted: int, *, tentative: bool = False) -> Segment:
        """Get the memory for a step over `tokens`, or raise OSError. `advance` follows it.

        `rewind` can take back a tentative step and all that follow it.
        """
        for kind, blocks in self.blocks.items():
            if kind.window:
                self._release_passed_pages(kind)
            if blocks and (last := blocks[-1]) and self._is_shared(last):
                blocks[-1] = self._copy(last, kind)
                self._copy_on_write.discard(last)
            while len(blocks) < kind.blocks_used(0, self._length + len(tokens)).stop:
                blocks.append(self._pool.allocate(self.layout.block_bytes[kind]))
        if tentative and self._before_guesses is None:
            recurrent = self._recurrent
            self._before_guesses = _Mark(
                self._length, self._copy(recurrent, RECURRENT) if recurrent else None
            )
        return Segment(tokens, self._length, wanted, self.blocks)

    def advance(self, segment: Segment) -> None:
        """The segment has been given to a runner."""
        self._length = segment.position + len(segment.tokens)

    # Going back

    def rewind(self, length: int) -> None:
        """End the tentative steps, keeping at most `length` tokens.

        Recurrent state keeps either all of those steps or none.
        """
        mark = self._before_guesses
        if mark is None:
            return
        self._before_guesses = None
        unused = mark.recurrent
        if length < self._length and mark.recurrent:
            unused = self._recurrent
            self.blocks[RECURRENT] = [mark.recurrent]
            length = mark.length
        self._length = min(self._length, length)
        if unused and not self._is_shared(unused):
            self._spare = unused

    def bookmark(self) -> None:
        """Keep what `truncate` needs to come back to here, in place of any earlier bookmark."""
        self._bookmark = self._before_guesses or _Mark(self._length, self._recurrent)

    def drop_bookmark(self) -> bool:
        """Returns whether there was one."""
        had_one = self._bookmark is not None
        self._bookmark = None
        return had_one

    def truncate(self, length: int) -> None:
        """Keep at most `length` tokens: as many as the state allows, which may be none."""
        if length >= self._length:
            return
        if self._bookmark and self._bookmark.length > length:
            self._bookmark = None
        if self._recurrent:
            usable = [mark for mark in self._marks if mark.length <= length]
            mark = max(usable, key=lambda each: each.length, default=_Mark(0))
            self.blocks[RECURRENT] = [mark.recurrent]
            length = mark.length
        self._before_guesses = None
        if length and self._can_go_on_from(length):
            self._cut(length)
        else:
            self.clear()

    @property
    def _recurrent(self) -> Block | None:
        blocks = self.blocks.get(RECURRENT)
        return blocks[0] if blocks else None

    @property
    def _marks(self) -> list[_Mark]:
        return [mark for mark in (self._before_guesses, self._bookmark) if mark]

    def _can_go_on_from(self, length: int) -> bool:
        return all(
            blocks[kind.blocks_used(length, length).start] for kind, blocks in self.blocks.items()
        )

    def _cut(self, length: int) -> None:
        """Drop the blocks past `length`, and note which of the rest a step must not write to."""
        self._length = length
        self._copy_on_write.clear()
        shares_last_page = length <= self._shared_length and length % PAGE_TOKENS
        for kind, blocks in self.blocks.items():
            del blocks[kind.blocks_used(0, length).stop :]
            if (shares_last_page or not kind.paged) and (last := blocks[-1]):
                self._copy_on_write.add(last)

    def _is_shared(self, block: Block) -> bool:
        bookmarked = self._bookmark is not None and block is self._bookmark.recurrent
        return bookmarked or block in self._copy_on_write

    def _copy(self, block: Block, kind: StateKind) -> Block:
        if kind.paged:
            return self._pool.copy(block)
        copy = self._pool.copy(block, self._spare)
        self._spare = None
        return copy

    def _release_passed_pages(self, kind: StateKind) -> None:
        earliest = min([self._length, *(mark.length for mark in self._marks)])
        pages = self.blocks[kind]
        page = kind.blocks_used(earliest, earliest).start
        while page > 0 and pages[page - 1] is not None:
            page -= 1
            pages[page] = None
