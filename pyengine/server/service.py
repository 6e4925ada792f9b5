"""What all requests share: the model, the settings, the queue and the metrics."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

import pyengine
from pyengine.server.errors import ApiError, Json
from pyengine.server.metrics import Metrics
from pyengine.server.settings import Settings


class Service:
    """Only the event loop's thread changes it, so it needs no lock."""

    def __init__(self, model: pyengine.Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.name = settings.name or model.info.name
        self.chat_defaults = dict(settings.defaults)
        self.text_defaults = {
            name: value
            for name, value in settings.defaults.items()
            if not pyengine.OPTIONS[name].chat_only
        }
        self.metrics = Metrics()
        self.queue_size = 0
        # Embedding holds a worker thread while it runs; the other workers are for new prompts.
        self.embedding_turns = asyncio.Semaphore(2)
        self._started = int(time.time())

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue, or refuse the request."""
        limit = self.settings.max_queue
        if count > limit:
            raise ApiError(400, f"the request asks for {count} replies; the limit is {limit}", "n")
        if self.queue_size + count > limit:
            message = f"the queue of {limit} replies is full; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.queue_size += count
        try:
            yield
        finally:
            self.queue_size -= count

    def card(self, name: str) -> Json:
        """The description of the model that is called `name`. Without --name, any name is its."""
        if self.settings.name and name != self.name:
            message = f"there is no model {name!r}; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")
        return {
            "id": self.name,
            "object": "model",
            "created": self._started,
            "owned_by": "pyengine",
        }
