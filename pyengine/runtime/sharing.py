"""How much of a sequence's state another prompt may take over.

What a prompt takes over shows in `cached_tokens` and in its timing. If that were every matching
token, a client could find another's secret by guessing one token at a time. So within a scope a
match counts only up to the end of a whole message, or of a whole page.

A secret may straddle the end of a page, which would let its first part be guessed alone. So the
end of a page gets one try: once a prompt has differed inside that page, it never counts again.

A client can also leave a guess in the cache, and see later whether it is still there. So how long a
sequence stays must not depend on another that matches it only to the middle of a message.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable

from pyengine.native import PAGE_TOKENS

_CLOSING_TOKENS = 2  # that a template puts after a reply: an end token, and perhaps a newline


class Sharing:
    """The terms on which one sequence's state is shared. Without a scope there are none."""

    def __init__(self, scope: str | None, message_ends: Iterable[int]) -> None:
        """The last of `message_ends` is the end of the prompt."""
        self.scope = scope
        self._message_ends = sorted(message_ends)
        self._whole_lengths = set(self._message_ends)
        self._missed_page_ends: set[int] = set()

    def grant(self, matched: int, *, differs: bool) -> int:
        """The length that a prompt gets, which has `matched` tokens and then `differs` or ends."""
        if self.scope is None:
            return matched
        page_end = matched - matched % PAGE_TOKENS
        if differs:
            self._missed_page_ends.add(page_end + PAGE_TOKENS)
        while page_end in self._missed_page_ends:
            page_end -= PAGE_TOKENS
        return max([page_end, *(length for length in self._whole_lengths if length <= matched)])

    def must_match(self, page_end: int) -> int | None:
        """How many tokens a prompt must match to get a page from disk, or None if none may.

        Files cannot count tries, so with a scope it is all of the page's last message.
        """
        if self.scope is None:
            return page_end
        index = bisect_left(self._message_ends, page_end)
        return self._message_ends[index] if index < len(self._message_ends) else None

    def note_kept(self, length: int) -> None:
        """Past the prompt lies the reply, which the chat's next turn will repeat whole."""
        if length > self._message_ends[-1]:
            self._whole_lengths.add(length)

    def may_stand_in(self, other: Sharing, length: int) -> bool:
        """Whether to take the place of a sequence that is the same as our first `length` tokens."""
        if self.scope is None or other is self:
            return True
        return any(0 <= end - length <= _CLOSING_TOKENS for end in self._whole_lengths)

    def inherit(self, other: Sharing, length: int) -> None:
        """Stand in for another sequence, which is the same up to `length`."""
        self._whole_lengths |= {end for end in other._whole_lengths if end <= length}
        self._missed_page_ends |= {end for end in other._missed_page_ends if end <= length}
