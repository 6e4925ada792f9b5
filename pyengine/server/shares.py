"""Dividing one memory budget among several models.

A model's share is fixed at the start and is its `memory_limit`. So its context, and with that its
replies, never depend on what else is loaded.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import pyengine
from pyengine.server.registry import Registry, tagged
from pyengine.server.served import Served, can_think

SERVER_BYTES = 35_000_000  # the web framework, as measured on Linux, and the JSON being written

# The context that a model is sure of before others get room, unless one was chosen.
_GENERATOR_TOKENS = 4096
_SEARCH_TOKENS = 8192
_CACHED_PROMPTS_BYTES = 256_000_000
# A large vision tower and a phone's photo. Estimates leave them out, as text needs neither.
_PICTURE_BYTES = 1_500_000_000
_INSPECTED = (
    "projector",
    "file",
    "revision",
    "context_length",
    "threads",
    "quantize",
    "kv_type",
    "overrides",
)


@dataclass(frozen=True)
class Source:
    """A model as it was given. `settings` are keywords of `pyengine.load`."""

    name: str | None
    path: str
    settings: dict[str, Any]


@dataclass(frozen=True)
class Need:
    """Bytes. `least` holds a modest context, and more than `most` would be of no use."""

    generates: bool
    least: int
    most: int


def divide(room: int, needs: Sequence[Need]) -> list[int]:
    """Generators get what embedders and rerankers leave, so that a search unloads nothing."""
    generators = [need for need in needs if need.generates]
    left = room - sum(need.least for need in needs if not need.generates)
    spare = left - sum(need.least for need in generators)

    def share(need: Need) -> int:
        if not need.generates:
            return need.least
        if spare >= 0:  # all stay loaded
            return need.least + spare // len(generators)
        return left if need.least <= left else room

    return [min(share(need), need.most, room) for need in needs]


def share_out(
    sources: Sequence[Source], memory_limit: str | None, check: Callable[[pyengine.Model], None]
) -> Registry:
    """Each model is loaded once and closed. So its faults show now, and no request downloads it."""
    sources = list(map(_within_own_context, sources))
    infos = [_inspect(source, memory_limit=memory_limit) for source in sources]
    names = [source.name or info.name for source, info in zip(sources, infos, strict=True)]
    for name in names:
        if list(map(tagged, names)).count(tagged(name)) > 1:
            raise ValueError(f"two models are called {name!r}; name each, as in -m NAME=MODEL")
    room = infos[0].memory_budget - SERVER_BYTES
    limited = memory_limit is not None
    needs = [_need(*each, room if limited else None) for each in zip(sources, infos, strict=True)]
    models = []
    for name, source, need, share in zip(names, sources, needs, divide(room, needs), strict=True):
        limits: dict[str, Any] = {"reserved_memory": SERVER_BYTES}
        if limited or need.least <= room:  # or else it runs slowly from the disk, as it would alone
            limits["memory_limit"] = share + SERVER_BYTES
        load = partial(pyengine.load, source.path, **source.settings, **limits)
        try:
            with load() as model:
                check(model)
                thinks = can_think(model)
        except (pyengine.Error, ValueError) as error:
            raise type(error)(f"{name}: {error}") from error
        alias = None if source.name else source.path
        models.append(Served(name, model.info, load, thinks=thinks, alias=alias, share=share))
    return Registry(models, room)


def _inspect(source: Source, **more: Any) -> pyengine.ModelInfo:
    settings = {name: value for name, value in source.settings.items() if name in _INSPECTED}
    return pyengine.inspect(source.path, **settings | more)


def _within_own_context(source: Source) -> Source:
    """A context that was chosen for chats is often more than an embedder or a reranker has."""
    own = _inspect(source, context_length=None)
    if own.kind == "chat" or source.settings.get("context_length", 0) <= own.max_context_length:
        return source
    return replace(source, settings=source.settings | {"context_length": None})


def _need(source: Source, info: pyengine.ModelInfo, room: int | None) -> Need:
    """`room` is what a memory limit leaves. Without one, cached prompts have a bound."""
    generates = info.kind == "chat"
    longest = _inspect(source).context_length
    modest = min(longest, _GENERATOR_TOKENS if generates else _SEARCH_TOKENS)
    least = _bytes(source, source.settings.get("context_length") or modest)
    pictures = _PICTURE_BYTES if info.vision else 0
    most = room or _bytes(source, longest) + pictures + _CACHED_PROMPTS_BYTES
    return Need(generates, least + pictures, most)


def _bytes(source: Source, context_length: int) -> int:
    total = _inspect(source, context_length=context_length).memory.total
    if draft := source.settings.get("draft"):
        total += pyengine.inspect(draft, context_length=context_length).memory.total
    return total
