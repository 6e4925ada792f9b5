"""The memory that a sequence carries between steps: pages of keys and values, recurrent state."""

from __future__ import annotations

import errno
import mmap as system
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from mmap import mmap
from typing import TypeAlias
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from pyengine.native import PAGE_TOKENS, Segment, StateLayout

Tokens: TypeAlias = NDArray[np.int32]

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23  # which Python does not name


def page_count(length: int) -> int:
    return -(-length // PAGE_TOKENS)


def first_window_page(layout: StateLayout, position: int) -> int:
    """The earliest page that the token at `position` can see in a windowed layer."""
    return max(0, position - layout.window + 1) // PAGE_TOKENS


def state_bytes(layout: StateLayout, length: int, rows: int) -> int:
    """The most that a sequence holds on its way to `length` tokens, in steps of `rows`.

    That counts one spare block of each kind, for the moment when a shared one is copied.
    """
    pages = page_count(length) + 1
    window_pages = min(pages, page_count(layout.window + rows) + 2)
    recurrent = 2 * layout.recurrent_bytes
    return pages * layout.page_bytes + window_pages * layout.window_page_bytes + recurrent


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


class Pool:
    """Hands out zeroed blocks within a limit. A block is free once nothing refers to it."""

    def __init__(
        self,
        limit: float,
        reclaim: Callable[[], bool],
        new_block: Callable[[int], mmap] = map_block,
    ) -> None:
        """`reclaim` lets go of something that is not essential, or returns False."""
        self.limit = limit
        self.held_elsewhere: Callable[[], float] = lambda: 0  # bytes that count against the limit
        self._reclaim = reclaim
        self._new_block = new_block
        self._blocks: defaultdict[int, WeakSet[mmap]] = defaultdict(WeakSet)

    @property
    def used(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    @property
    def capacity(self) -> float:
        """The most that all blocks together may take at present."""
        return self.limit - self.held_elsewhere()

    def allocate(self, size: int) -> mmap:
        while True:
            try:
                if self.used + size > self.capacity:
                    raise OSError(errno.ENOMEM, "memory_limit is reached")
                block = self._new_block(size)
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

    def copy(self, source: mmap) -> mmap:
        block = self.allocate(len(source))
        block[:] = source
        return block


@dataclass(frozen=True, eq=False)
class Prefix:
    """A sequence's state after `tokens`. It serves every length from `shortest` to its own."""

    tokens: Tokens
    shortest: int = 0
    pages: Sequence[mmap] = ()
    window_pages: Sequence[mmap | None] = ()
    recurrent: mmap | None = None

    @property
    def blocks(self) -> set[mmap]:
        return set(filter(None, (*self.pages, *self.window_pages, self.recurrent)))


class State:
    """The state of the first `length` tokens of a sequence.

    It shares blocks with prefixes, and copies one only when a step is about to write to it.
    """

    def __init__(self, layout: StateLayout, pool: Pool) -> None:
        self.layout = layout
        self.length = 0
        self.pages: list[mmap] = []
        self.window_pages: list[mmap | None] = []
        self.recurrent: mmap | None = None
        self._pool = pool
        self._borrowed: set[mmap] = set()
        self._pin: int | None = None
        self._pinned_recurrent: mmap | None = None
        self._bookmark: int | None = None
        self._bookmarked_recurrent: mmap | None = None
        self._shared_length = 0  # prefixes may read the positions below it

    def resume(self, prefix: Prefix, length: int) -> None:
        count = page_count(length)
        self.length = self._shared_length = length
        self.pages = list(prefix.pages[:count])
        self.window_pages = list(prefix.window_pages[:count])
        self.recurrent = prefix.recurrent
        last = (*self.pages[-1:], *self.window_pages[-1:]) if length % PAGE_TOKENS else ()
        self._borrowed = set(filter(None, (*last, self.recurrent)))

    def snapshot(self, tokens: Sequence[int]) -> Prefix:
        """The sequence may go on filling its last page: the prefix ignores later positions."""
        shortest, count = 0, page_count(self.length)
        if self.recurrent is not None:
            shortest = self.length
            self._borrowed.add(self.recurrent)
        elif passed := self.window_pages.count(None):
            shortest = passed * PAGE_TOKENS + self.layout.window - 1
        self._shared_length = self.length
        known = np.array(tokens[: self.length], np.int32)
        pages, window_pages = self.pages[:count], self.window_pages[:count]
        return Prefix(known, shortest, pages, window_pages, self.recurrent)

    def segment(self, tokens: Sequence[int], wanted: int, *, tentative: bool = False) -> Segment:
        """Get the memory for a step over `tokens`, or raise OSError. Add to `length` after it.

        `rewind` can take back a tentative step and all that follow it.
        """
        layout, count = self.layout, page_count(self.length + len(tokens))
        if layout.window_page_bytes:
            self._release_passed_windows()
        if self._borrowed:
            self._copy_borrowed()
        while layout.page_bytes and len(self.pages) < count:
            self.pages.append(self._pool.allocate(layout.page_bytes))
        while layout.window_page_bytes and len(self.window_pages) < count:
            self.window_pages.append(self._pool.allocate(layout.window_page_bytes))
        if layout.recurrent_bytes and self.recurrent is None:
            self.recurrent = self._pool.allocate(layout.recurrent_bytes)
        if tentative and self._pin is None:
            self._set_pin()
        return Segment(tokens, self.length, wanted, self.pages, self.window_pages, self.recurrent)

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens. Recurrent state can only go all the way back."""
        if length < self.length and self._pin is not None:
            self.length = length if self.recurrent is None else self._pin
            self.recurrent, self._pinned_recurrent = self._pinned_recurrent, self.recurrent
        self._pin = None
        if self._bookmark is not None and self._bookmark > self.length:
            self.drop_bookmark()

    def bookmark(self) -> None:
        """Keep what `truncate` needs to come back to here, in place of any earlier bookmark."""
        if self._pin is None:
            self._bookmark, self._bookmarked_recurrent = self.length, self.recurrent
            self._borrowed.update(filter(None, [self.recurrent]))
        else:  # the latest tokens are guesses, and may yet be taken back
            self._bookmark, self._bookmarked_recurrent = self._pin, self._pinned_recurrent
            self._borrowed.update(filter(None, [self._pinned_recurrent]))

    def drop_bookmark(self) -> None:
        self._bookmark = self._bookmarked_recurrent = None

    def truncate(self, length: int) -> None:
        """Keep at most `length` tokens: as many as the state allows, which may be none."""
        if length >= self.length:
            return
        self._pin = self._pinned_recurrent = None
        if self._bookmark is not None and self._bookmark > length:
            self.drop_bookmark()
        if self.layout.recurrent_bytes:
            length, self.recurrent = self._bookmark or 0, self._bookmarked_recurrent
            self._borrowed.update(filter(None, [self.recurrent]))
        if self.window_pages and not self.window_pages[first_window_page(self.layout, length)]:
            length = 0
        self.length = length
        del self.pages[page_count(length) :], self.window_pages[page_count(length) :]
        if length < self._shared_length and length % PAGE_TOKENS:
            self._borrowed.update(filter(None, (*self.pages[-1:], *self.window_pages[-1:])))

    def _set_pin(self) -> None:
        if self.recurrent is not None:
            if self._pinned_recurrent in (None, self._bookmarked_recurrent):
                self._pinned_recurrent = self._pool.allocate(len(self.recurrent))
            assert self._pinned_recurrent is not None
            self._pinned_recurrent[:] = self.recurrent
        self._pin = self.length

    def _release_passed_windows(self) -> None:
        kept = [each for each in (self.length, self._pin, self._bookmark) if each is not None]
        page = first_window_page(self.layout, min(kept))
        while page > 0 and self.window_pages[page - 1] is not None:
            page -= 1
            self.window_pages[page] = None

    def _copy_borrowed(self) -> None:
        if self.pages:
            self.pages[-1] = self._owned(self.pages[-1])
        if self.window_pages and (page := self.window_pages[-1]) is not None:
            self.window_pages[-1] = self._owned(page)
        if self.recurrent is not None:
            self._pinned_recurrent = None  # or there would be three for a moment
            self.recurrent = self._owned(self.recurrent)
        self._borrowed.clear()

    def _owned(self, block: mmap) -> mmap:
        if block not in self._borrowed:
            return block
        copy = self._pool.copy(block)
        self._borrowed.remove(block)
        return copy
