"""The states of earlier sequences, from which a new one resumes where it can."""

from __future__ import annotations

from collections.abc import Sequence

from pyengine.native import PAGE_TOKENS, StateLayout
from pyengine.runtime.state import Prefix, State, Tokens

MOST_PREFIXES = 128  # each is compared with every new prompt
WORTH_SHARING = 16  # fewer tokens cost no more to compute than an extra step does
QUESTION_LENGTHS = (32, 256)  # guesses at how long the question after a document is
LONG_PROMPT = 2 * PAGE_TOKENS


def shared_length(first: Tokens, second: Tokens) -> int:
    length = min(len(first), len(second))
    differences = (first[:length] != second[:length]).nonzero()[0]
    return int(differences[0]) if len(differences) else length


def needs_snapshots(layout: StateLayout) -> bool:
    return bool(layout.window_page_bytes or layout.recurrent_bytes)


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


class PrefixCache:
    """Keeps the latest prefix, and within `budget` bytes the most recently used of the others."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._prefixes: list[Prefix] = []  # the least recently used first

    def resume(self, state: State, tokens: Tokens) -> int:
        """Start `state` as far into `tokens` as possible.

        Returns the most tokens that any prefix shares with them, which may be further.
        """
        best, reach, longest = None, 0, 0
        for prefix in self._prefixes:
            shared = shared_length(prefix.tokens, tokens)
            longest = max(longest, shared)
            if shared > reach and shared >= prefix.shortest:
                best, reach = prefix, shared
        if best is not None:
            state.resume(best, reach)
            # A template's first few tokens are no reason to keep a whole conversation.
            if 2 * reach >= len(best.tokens):
                self._prefixes.remove(best)
                self._prefixes.append(best)
        return longest

    def keep(self, new: Prefix) -> None:
        if not len(new.tokens):
            return
        new = next((old for old in self._prefixes if _serves(old, new)), new)
        self._prefixes = [old for old in self._prefixes[-MOST_PREFIXES:] if not _serves(new, old)]
        seen, size = new.blocks, 0
        for index in reversed(range(len(self._prefixes))):
            blocks = self._prefixes[index].blocks - seen
            seen |= blocks
            size += sum(map(len, blocks))
            if size > self._budget:
                del self._prefixes[: index + 1]
                break
        self._prefixes.append(new)

    def evict(self) -> bool:
        """Forget the least recently used prefix, if there is one."""
        if not self._prefixes:
            return False
        del self._prefixes[0]
        return True


def _serves(prefix: Prefix, other: Prefix) -> bool:
    """Whether `prefix` can do all that `other` does."""
    length = len(other.tokens)
    spans = prefix.shortest <= other.shortest and length <= len(prefix.tokens)
    return spans and prefix.tokens[:length].tobytes() == other.tokens.tobytes()
