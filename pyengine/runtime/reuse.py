"""Starting a request from state that others computed, and keeping its own for later ones."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pyengine.native import PAGE_TOKENS
from pyengine.runtime.prefixes import (
    LONG_PROMPT,
    WORTH_SHARING,
    PrefixCache,
    needs_snapshots,
    shareable,
    snapshot_marks,
)
from pyengine.runtime.state import Pool
from pyengine.runtime.turns import Entry

if TYPE_CHECKING:
    from pyengine.runtime.store import PrefixStore


class Reuse:
    def __init__(self, cache: PrefixCache, store: PrefixStore | None, pool: Pool) -> None:
        self._cache = cache
        self._store = store
        self._pool = pool

    def resume(self, entry: Entry, running: list[Entry]) -> bool:
        """Give a request what is cached. False if another is about to compute much more of it."""
        request = entry.request
        state = entry.state
        if request.cache:
            entry.prompt = prompt = entry.cache_keys()
            seen_before = self._cache.resume(
                state, prompt, request.next_wanted, request.cache_scope
            )
            if _follows_another(entry, running):
                state.clear()
                return False
            if self._store:
                self._store.resume(state, prompt, request.next_wanted, entry.sharing, self._pool)
            entry.marks = snapshot_marks(
                state.layout,
                state.length,
                len(prompt),
                request.boundaries,
                stored=bool(self._store),
            )
            if request.insets and needs_snapshots(state.layout):  # other questions may follow it
                entry.marks |= {each.end for each in request.insets[-1:] if each.end > state.length}
            if seen_before >= state.length + WORTH_SHARING:  # two prompts part here; more may
                entry.marks.add(seen_before)
        entry.resumed = entry.computed = state.length
        return True

    def after_step(self, entry: Entry, before: int) -> bool:
        """Keep what the step from the length `before` has completed. True if others can use it."""
        if not entry.request.cache:
            return False
        if self._store:
            _save(self._store, entry, before)
        length = entry.state.length
        if not entry.marks or min(entry.marks) > length:
            return False
        entry.marks = {mark for mark in entry.marks if mark > length}
        self.keep(entry)
        return True

    def keep(self, entry: Entry) -> None:
        if entry.request.cache and entry.state.length:
            self._cache.keep(entry.state.snapshot(entry.cache_keys()), entry.sharing)


def _follows_another(entry: Entry, running: list[Entry]) -> bool:
    request = entry.request
    for other in running:
        if other.request.cache and other.computed < len(other.prompt):
            shared = shareable(other.prompt, other.sharing, entry.prompt, request.cache_scope)
            shared = min(shared, request.next_wanted)
            if shared >= entry.state.length + WORTH_SHARING and shared > other.computed:
                other.marks.add(shared)
                return True
    return False


def _save(store: PrefixStore, entry: Entry, before: int) -> None:
    state = entry.state
    if state.length // PAGE_TOKENS > before // PAGE_TOKENS:
        keys = entry.cache_keys()
        store.save(state, keys, entry.sharing, entry.saved)
        for mark in entry.marks:
            held = mark == state.length if state.layout.recurrent_bytes else mark <= state.length
            if held and mark % PAGE_TOKENS == 0:
                store.save(state, keys, entry.sharing, entry.saved, mark)
    end = len(entry.prompt)
    if before < end <= state.length and end - entry.resumed > LONG_PROMPT:
        store.save_tail(state, entry.prompt, entry.sharing)
