"""What all requests share: the model, the settings, the queue and the metrics."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyengine
from pyengine.server.errors import ApiError, Json, as_api_error
from pyengine.server.logs import OnceEach
from pyengine.server.metrics import Metrics
from pyengine.server.settings import Settings, without_chat_options

log = logging.getLogger(__name__)
log.addFilter(OnceEach())

LARGEST_BODIES_AT_ONCE = 16
_SMALL_BODY_BYTES = 2**16  # these are always read, so that large ones cannot keep them out


class Service:
    """Only the event loop's thread changes it, so it needs no lock."""

    def __init__(self, model: pyengine.Model, settings: Settings) -> None:
        self.model = model
        self.settings = settings
        self.name = settings.name or model.info.name
        self.chat_defaults = dict(settings.defaults)
        self.text_defaults = without_chat_options(settings.defaults)
        self.metrics = Metrics()
        self.queue_size = 0
        self._upload_bytes = 0
        self._started = int(time.time())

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
        """Bound the bodies that are still arriving. Call the result with one's size so far."""
        counted = 0

        def count_bytes(size: int) -> None:
            nonlocal counted
            self._upload_bytes += size - counted
            counted = size
            limit = LARGEST_BODIES_AT_ONCE * self.settings.max_body_bytes
            if size > _SMALL_BODY_BYTES and self._upload_bytes > limit:
                message = "too many large requests are arriving; try again shortly"
                raise ApiError(429, message, headers={"Retry-After": "1"})

        try:
            yield count_bytes
        finally:
            self._upload_bytes -= counted

    def check_model(self) -> None:
        """Raise a 503 once the model's file has changed, which only a restart can mend."""
        try:
            self.model.verify()
        except pyengine.ModelFileError as error:
            log.warning("%s", error)  # it has the file's path, which is not for clients
            message = "the model's file has changed since it was loaded; restart the server"
            raise ApiError(503, message, code="model_changed") from None

    def as_api_error(self, error: Exception) -> ApiError:
        if isinstance(error, pyengine.ModelFileError):
            try:
                self.check_model()
            except ApiError as changed:
                return changed
        return as_api_error(error)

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
            "max_model_len": self.model.info.context_length,  # vLLM's name, which clients look for
        }
