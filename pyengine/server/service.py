"""What all requests share: the models, the settings, the queue and the metrics."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyengine
from pyengine.server.errors import ApiError, Json
from pyengine.server.logs import OnceEach
from pyengine.server.metrics import Metrics
from pyengine.server.registry import Registry
from pyengine.server.served import Served
from pyengine.server.settings import Settings, without_chat_options

log = logging.getLogger(__name__)
log.addFilter(OnceEach())

LARGEST_BODIES_AT_ONCE = 16
_TEXT_BODY_BYTES = 4 * 2**20
_PICTURES_BODY_BYTES = 32 * 2**20  # a phone's photo has up to 20 MB, and base64 adds a third
_MOST_BODIES_BYTES = 64 * 2**20
_SMALL_BODY_BYTES = 2**16  # these are always read, so that large ones cannot keep them out


class Service:
    """Only the event loop's thread changes it, so it needs no lock."""

    def __init__(self, registry: Registry, settings: Settings) -> None:
        self.registry = registry
        self.settings = settings
        self.chat_defaults = dict(settings.defaults)
        self.text_defaults = without_chat_options(settings.defaults)
        self.metrics = Metrics()
        self.queue_size = 0
        sees = any(served.info.vision for served in registry.models)
        self.max_body_bytes = settings.max_body_bytes or (
            _PICTURES_BODY_BYTES if sees else _TEXT_BODY_BYTES
        )
        self._upload_bytes = 0
        self.started = int(time.time())

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue, or refuse the request."""
        limit = self.settings.max_queue
        if self.queue_size + count > limit:
            message = f"the queue of {limit} replies is full; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})
        self.queue_size += count
        try:
            yield
        finally:
            self.queue_size -= count

    @contextmanager
    def upload(self) -> Iterator[Callable[[int], None]]:
        """Bound the bodies that requests hold. Call the result with one's size so far."""
        counted = 0
        largest = self.max_body_bytes
        limit = min(LARGEST_BODIES_AT_ONCE * largest, max(largest, _MOST_BODIES_BYTES))

        def count_bytes(size: int) -> None:
            nonlocal counted
            self._upload_bytes += size - counted
            counted = size
            if size > _SMALL_BODY_BYTES and self._upload_bytes > limit:
                message = "too many large requests are under way; try again shortly"
                raise ApiError(429, message, headers={"Retry-After": "1"})

        try:
            yield count_bytes
        finally:
            self._upload_bytes -= counted

    def card(self, served: Served) -> Json:
        return {
            "id": served.name,
            "object": "model",
            "created": self.started,
            "owned_by": "pyengine",
            "max_model_len": served.info.context_length,  # vLLM's name, which clients look for
            "capabilities": served.capabilities,
        }


def check_file(model: pyengine.Model | None) -> None:
    """Raise a 503 once a loaded model's file has changed."""
    try:
        if model:
            model.verify()
    except pyengine.ModelFileError as error:
        log.warning("%s", error)  # it has the file's path, which is not for clients
        message = "the model's file has changed since it was loaded; restart the server"
        raise ApiError(503, message, code="model_changed") from None
