"""Whether one-token steps prefetch at full speed or patiently. Either gives the same results."""

from __future__ import annotations

from collections import deque

FIRST_TRIAL, LAST_TRIAL = 4, 32  # steps from one trial of the other pace to the next


class Pace:
    """Patience is quicker where cores share a narrow link to memory, which no system reports.

    In a virtual machine it even changes, so now and then one step tries the other pace.
    """

    def __init__(self) -> None:
        self._patient = False
        self._recent: deque[float] = deque(maxlen=FIRST_TRIAL - 1)
        self._left = self._interval = FIRST_TRIAL

    @property
    def patient(self) -> bool:
        return self._patient if self._left else not self._patient

    def record(self, seconds: float) -> None:
        if self._left:
            self._left -= 1
            self._recent.append(seconds)
            return
        if seconds < min(self._recent):  # the least, since a step is often delayed
            self._patient, self._interval = not self._patient, FIRST_TRIAL
        else:
            self._interval = min(2 * self._interval, LAST_TRIAL)
        self._left = self._interval
