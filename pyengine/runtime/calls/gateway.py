"""Handing a model's calls to its scheduler, until the model is closed."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from pyengine.runtime.calls import shutdown
from pyengine.runtime.calls.budget import Budget
from pyengine.runtime.engine import engine
from pyengine.runtime.request import Request
from pyengine.runtime.scheduler import Scheduler

if TYPE_CHECKING:
    from pyengine.runtime.draft_model import DraftModel

CLOSED = "The model is closed. Load it again to use it."


class Gateway:
    """The calls under way on one model. Any number of threads may use it.

    Gateway reach the scheduler only through this, so none can keep a closed model's weights mapped.
    """

    def __init__(self, scheduler: Scheduler, draft: DraftModel | None, budget: Budget) -> None:
        self.draft = draft
        self.budget = budget
        self.closed = threading.Event()
        self._scheduler: Scheduler | None = scheduler
        shutdown.register()

    @property
    def scheduler(self) -> Scheduler:
        if (scheduler := self._scheduler) is None:
            raise ValueError(CLOSED)
        return scheduler

    def submit(self, requests: Sequence[Request]) -> None:
        for request in requests:
            shutdown.cancel_at_exit(request)
        self.scheduler.submit(requests)

    def close(self) -> None:
        if (scheduler := self._scheduler) is None:  # another thread is closing it
            return
        self._scheduler = None
        self.draft = None
        self.closed.set()
        scheduler.runner.interrupt()
        engine.call(partial(scheduler.close, ValueError(CLOSED)))
