"""The states of earlier sequences, from which a new one resumes where it can."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pyengine.native import PAGE_TOKENS, StateLayout
from pyengine.runtime.sharing import Sharing
from pyengine.runtime.state import CacheKeys, Prefix, State

MOST_PREFIXES = 128  # each is compared with every new prompt
WORTH_SHARING = 16  # fewer tokens cost no more to compute than an extra step does
QUESTION_LENGTHS = (32, 256)  # guesses at how long the question after a document is
LONG_PROMPT = 2 * PAGE_TOKENS


def shared_length(first: CacheKeys, second: CacheKeys) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def needs_snapshots(layout: StateLayout) -> bool:
    return not layout.keeps_every_position


def snapshot_marks(
    layout: StateLayout, start: int, end: int, boundaries: Sequence[int], *, stored: bool
) -> set[int]:
    """The lengths, in a prompt computed from `start` to `end`, at which to keep its state.

    Windowed and recurrent state serves few lengths, so it is kept where a later prompt is likely
    to part from this one: after the system message, after the last message, and near the end.
    """
    marks = {end}
    if needs_snapshots(layout):
        marks.update(boundaries[:1], boundaries[-1:])
        if stored or end - start > LONG_PROMPT:  # files hold whole pages only
            likely = [end - length for length in QUESTION_LENGTHS]
            likely += boundaries[:1] if stored else ()
            marks.update(length - length % PAGE_TOKENS for length in likely)
    return {mark for mark in marks if mark > start}


@dataclass
class Saved:
    """The files in `cache_dir` that one sequence has written or found so far."""

    names: set[str] = field(default_factory=set)
    since: float = field(default_factory=time.time)


class _Kept(NamedTuple):
    prefix: Prefix
    sharing: Sharing


class PrefixCache:
    """Keeps the latest prefix, and within `budget` bytes the most recently used of the others."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._kept: list[_Kept] = []  # the least recently used first

    def resume(self, state: State, keys: CacheKeys, most: int, scope: str | None) -> int:
        """Start `state` as far into `keys` as possible, up to the length `most`.

        Returns the most tokens that any prefix shares with them, which may be further.
        """
        best = None
        best_length = longest = 0
        for kept in self._kept:
            shared = min(most, shareable(kept.prefix.keys, kept.sharing, keys, scope))
            longest = max(longest, shared)
            if shared > best_length and shared >= kept.prefix.shortest:
                best = kept
                best_length = shared
        if best is not None:
            state.resume(best.prefix, best_length)
            # A template's first few tokens are no reason to keep a whole conversation.
            # Within a scope, a longer stay would tell that a guess was right.
            if scope is None and 2 * best_length >= len(best.prefix.keys):
                self._kept.remove(best)
                self._kept.append(best)
        return longest

    def keep(self, prefix: Prefix, sharing: Sharing) -> None:
        if not len(prefix.keys):
            return
        sharing.note_kept(len(prefix.keys))
        new = _Kept(prefix, sharing)
        if sharing.scope is None:  # within a scope, this would tell that a guess was right
            new = next((old for old in self._kept if _serves(old, new)), new)
        others = []
        for old in self._kept[-MOST_PREFIXES:]:
            length = len(old.prefix.keys)
            if _serves(new, old) and new.sharing.may_stand_in(old.sharing, length):
                new.sharing.inherit(old.sharing, length)
            else:
                others.append(old)
        self._kept = [*self._within_budget(others, new.prefix), new]

    def evict(self) -> bool:
        """Forget the least recently used prefix, if there is one."""
        if not self._kept:
            return False
        del self._kept[0]
        return True

    def _within_budget(self, others: list[_Kept], latest: Prefix) -> list[_Kept]:
        counted = latest.held
        size = 0
        for index in reversed(range(len(others))):
            blocks = others[index].prefix.held - counted
            counted |= blocks
            size += sum(map(len, blocks))
            if size > self._budget:
                return others[index + 1 :]
        return others


def shareable(theirs: CacheKeys, sharing: Sharing, ours: CacheKeys, scope: str | None) -> int:
    """How many tokens of another sequence's state a prompt in `scope` may take over."""
    if scope != sharing.scope:
        return 0
    matched = shared_length(theirs, ours)
    return sharing.grant(matched, differs=matched < min(len(theirs), len(ours)))


def _serves(kept: _Kept, other: _Kept) -> bool:
    """Whether `kept` can do all that `other` does."""
    ours, theirs = kept.prefix, other.prefix
    return (
        kept.sharing.scope == other.sharing.scope
        and ours.shortest <= theirs.shortest
        and len(theirs.keys) <= len(ours.keys)
        and ours.keys[: len(theirs.keys)].tobytes() == theirs.keys.tobytes()
    )
