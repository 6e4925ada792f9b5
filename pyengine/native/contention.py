"""How many threads a step uses while other programs want the cores."""

from __future__ import annotations

from time import monotonic

WINDOW = 0.03  # seconds of stepping that are judged together
TOLERATED = 0.3  # the share of one thread's time that may go to waiting for a core
FIRST_RETRY = 0.25  # seconds until a team that has shrunk tries to grow
LAST_RETRY = 4.0  # the most that this doubles to


class TeamSize:
    """A team waits for its slowest member, so a thread without a core is worse than none."""

    def __init__(self, most: int) -> None:
        self._size = self._most = most
        self._elapsed = self._starved = self._retry_at = 0.0
        self._retry_after = FIRST_RETRY
        self._starved_before = False

    @property
    def current(self) -> int:
        if self._size < self._most and monotonic() >= self._retry_at:
            self._size = self._most
            self._elapsed = self._starved = 0.0
        return self._size

    def record(self, elapsed: float, starved: float) -> None:
        """Take note of a step, and of how long its threads, summed, were kept from running."""
        self._elapsed += elapsed
        self._starved += starved
        if self._elapsed < WINDOW:
            return
        idle_threads = self._starved / self._elapsed
        self._elapsed = self._starved = 0.0
        if idle_threads <= TOLERATED:
            if self._size == self._most:
                self._retry_after = FIRST_RETRY
                self._starved_before = False
        elif not self._starved_before:
            self._starved_before = True  # a single case may be due to page faults
        elif self._size > 1:
            self._size = max(1, self._size - max(1, round(idle_threads)))
            self._retry_at = monotonic() + self._retry_after
            self._retry_after = min(2 * self._retry_after, LAST_RETRY)
