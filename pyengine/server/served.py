"""A model that the server was given, whether or not it is in memory."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import pyengine

Turn = asyncio.Future["pyengine.Model"]  # a request's claim on a model


@dataclass(eq=False)
class Served:
    name: str
    info: pyengine.ModelInfo
    load: Callable[[], pyengine.Model] | None = None  # None if it must never be unloaded
    model: pyengine.Model | None = None
    thinks: bool = False
    alias: str | None = None  # the path or hub id as it was given, if no name was
    share: int = 0  # the bytes of the budget that it takes while it is loaded

    users: set[Turn] = field(default_factory=set)
    waiting: set[Turn] = field(default_factory=set)
    admission: asyncio.Task[None] | None = None  # lets in those that are waiting
    leaving: bool = False  # it takes no new users, so that it can be unloaded
    last_used: float = field(default_factory=time.monotonic)
    keep_seconds: float | None = None  # for which it stays when idle; None is until room is short
    expiry: asyncio.TimerHandle | None = None

    @property
    def seconds_left(self) -> float:
        """Until it is unloaded for being idle."""
        if self.keep_seconds is None or self.load is None:
            return math.inf
        return self.keep_seconds - (0 if self.users else time.monotonic() - self.last_used)

    @property
    def capabilities(self) -> list[str]:
        """In Ollama's words. Any model that generates can be held to the syntax of a tool call."""
        if self.info.kind != "chat":
            return ["embedding" if self.info.kind == "embedder" else "reranking"]
        more = {"thinking": self.thinks, "vision": self.info.vision}
        return ["completion", "tools", *(name for name, able in more.items() if able)]


def can_think(model: pyengine.Model) -> bool:
    """Whether its chat template has a switch for thinking, or opens each reply with a thought."""
    if model.info.kind != "chat":
        return False
    try:
        on, off = (
            model.render("Hi", template_args={"enable_thinking": each}) for each in (True, False)
        )
    except (pyengine.Error, ValueError):  # it has no template, or one for other messages
        return False
    return on != off or "<think>" in model.detokenize(on, special=True)
