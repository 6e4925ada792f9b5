"""Whether one-token steps prefetch at full speed or slowly. Either gives the same results."""

from __future__ import annotations

from collections import deque

# Steps from one trial of the other pace to the next. Trials that lose become rarer.
SHORTEST_INTERVAL = 4
LONGEST_INTERVAL = 32


class PrefetchPace:
    """Slow prefetching decodes about a tenth faster where cores share a narrow link to memory.

    No system reports that, and in a virtual machine it changes. So now and then one step tries the
    other pace, and the quicker is kept.
    """

    def __init__(self) -> None:
        self._slow = False
        self._recent_seconds: deque[float] = deque(maxlen=SHORTEST_INTERVAL - 1)
        self._interval = SHORTEST_INTERVAL
        self._steps_to_trial = SHORTEST_INTERVAL

    @property
    def slow(self) -> bool:
        """The pace of the next step."""
        return self._slow if self._steps_to_trial else not self._slow

    def record(self, seconds: float) -> None:
        if self._steps_to_trial:
            self._steps_to_trial -= 1
            self._recent_seconds.append(seconds)
            return
        if seconds < min(self._recent_seconds):  # the least, since a step is often delayed
            self._slow = not self._slow
            self._interval = SHORTEST_INTERVAL
        else:
            self._interval = min(2 * self._interval, LONGEST_INTERVAL)
        self._steps_to_trial = self._interval
