"""What Ollama's requests share: `keep_alive`, and the times that their answers report."""

import re
from time import perf_counter
from typing import Annotated, Self

from pydantic import BeforeValidator

from pyengine.server.bodies import Body
from pyengine.server.errors import Json
from pyengine.server.exchange import Exchange

DEFAULT_KEEP_SECONDS = 300
_LONGEST_KEEP_SECONDS = 1e9

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"\d+(?:\.\d*)?|\.\d+"
_TERM = re.compile(f"({_NUMBER})({'|'.join(_SECONDS)})")
_DURATION = re.compile(f"[-+]?(?:{_NUMBER}|(?:{_TERM.pattern})+)")


def _seconds(duration: object) -> object:
    """A number of seconds, or a duration as Go writes it."""
    if not isinstance(duration, str):
        return duration
    if len(duration) > 100 or not _DURATION.fullmatch(duration):
        raise ValueError('expected seconds, or a duration such as "5m" or "1h30m"')
    terms = [float(count) * _SECONDS[unit] for count, unit in _TERM.findall(duration)]
    if not terms:
        return float(duration)
    return -sum(terms) if duration.startswith("-") else sum(terms)


class OllamaBody(Body):
    keep_alive: Annotated[float, BeforeValidator(_seconds)] | None = None

    @classmethod
    def read(cls, given: Json) -> Self:
        """Ollama takes 8192.0 for an integer option, and Home Assistant's forms send that."""
        if isinstance(options := given.get("options"), dict):
            whole = {
                name: int(value)
                for name, value in options.items()
                if isinstance(value, float) and value.is_integer()
            }
            given = given | {"options": options | whole}
        return super().read(given)


class Visit:
    """A request's use of its model, timed from before the model is loaded."""

    def __init__(self, exchange: Exchange, body: OllamaBody) -> None:
        self._exchange = exchange
        self._body = body
        self._began = perf_counter()
        self._load_seconds = 0.0

    @property
    def name(self) -> str:
        return self._body.model or self._exchange.served.name

    async def take_model(self) -> None:
        await self._exchange.take_model(self._body, self._keep_seconds())
        self._load_seconds = perf_counter() - self._began

    async def load_or_unload(self) -> str:
        """What a request with no input asks for. Returns which of the two it was."""
        if self._body.keep_alive != 0:
            await self.take_model()
            return "load"
        registry = self._exchange.service.registry
        self._exchange.served = registry.find(self._body.model, self._body.kind)
        await registry.release(self._exchange.served)
        return "unload"

    def durations(self) -> Json:
        return {
            "total_duration": nanoseconds(perf_counter() - self._began),
            "load_duration": nanoseconds(self._load_seconds),
        }

    def _keep_seconds(self) -> float | None:
        seconds = self._body.keep_alive
        if seconds is None:  # a lone model has no other to make room for
            several = len(self._exchange.service.registry.models) > 1
            return DEFAULT_KEEP_SECONDS if several else None
        return seconds if 0 <= seconds < _LONGEST_KEEP_SECONDS else None


def nanoseconds(seconds: float) -> int:
    """At least one, because clients divide by it."""
    return max(1, round(seconds * 1e9))
