"""How many threads a step uses while other programs want the cores."""

from __future__ import annotations

# All in seconds of stepping.
WINDOW = 0.03
FIRST_RETRY = 0.25
LAST_RETRY = 4.0
# The share of one thread's time that may go to waiting for a core.
TOLERATED = 0.3


class TeamSize:
    """A team waits for its slowest member, so a thread without a core is worse than none."""

    def __init__(self, most: int) -> None:
        self.current = self._most = most
        self._elapsed = self._starved = self._calm = 0.0
        self._retry_after = FIRST_RETRY / 2
        self._suffered = False

    def record(self, elapsed: float, starved: float) -> None:
        """Take note of a step, and of how long its threads, summed, were kept from running."""
        self._elapsed += elapsed
        self._starved += starved
        if self._elapsed < WINDOW:
            return
        idle_threads = self._starved / self._elapsed
        starved_now = idle_threads > TOLERATED and self.current > 1
        if starved_now and not self._suffered:
            self._suffered = True  # once may be page faults, or a thread being started
        elif starved_now:
            self.current = max(1, self.current - max(1, round(idle_threads)))
            self._retry_after = min(2 * self._retry_after, LAST_RETRY)
            self._calm = 0.0
        elif self.current == self._most:
            self._retry_after, self._suffered = FIRST_RETRY / 2, False
        else:
            self._calm += self._elapsed
            if self._calm >= self._retry_after:
                self.current += 1
                self._calm = 0.0
        self._elapsed = self._starved = 0.0
