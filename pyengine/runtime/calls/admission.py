"""Handing a model's calls to its scheduler, until the model is closed."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial

from pyengine.runtime.calls.stream import CLOSED, Stream
from pyengine.runtime.engine import engine
from pyengine.runtime.generation import Generation
from pyengine.runtime.reply import Reply
from pyengine.runtime.request import Request, wait_for
from pyengine.runtime.scheduler import Scheduler


class Calls:
    """The calls under way on one model. Any number of threads may use it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._closed = threading.Event()

    def stream(self, generation: Generation) -> Stream:
        stream = Stream(generation, self._closed)
        self.scheduler.submit([generation])
        return stream

    def replies(self, generations: Sequence[Generation]) -> list[Reply]:
        self.run(generations)
        return [generation.reply() for generation in generations]

    def run(self, requests: Sequence[Request]) -> None:
        self.scheduler.submit(requests)
        wait_for(requests)

    def close(self) -> None:
        self._closed.set()
        self.scheduler.runner.interrupt()
        engine.call(partial(self.scheduler.close, ValueError(CLOSED)))
