"""Sliding windows: which blocks attend only to the last few positions."""

from collections.abc import Callable

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import (
    MAX_POSITIONS,
    Settings,
    periodic,
    shortest_pattern,
    unsupported,
)
from pyengine.architectures.translation import Keys, Translation, hub_block_count

LENGTH = "attention.sliding_window"
PATTERN = "attention.sliding_window_pattern"
# Only a family's default: each period begins with its full block, and does not end with it.
FULL_FIRST = "attention.sliding_window_full_first"
FULL = "full_attention"
SLIDING = "sliding_attention"


def window_length(scope: Scope) -> int:
    """0 for a model without windows."""
    return scope.settings.count(LENGTH, 0, most=MAX_POSITIONS)


def slides(scope: Scope) -> bool:
    return scope.shared(_sliding_blocks)[scope.index]


def window(scope: Scope) -> int | None:
    """The distance at which this block no longer sees a key, if any is that far."""
    length = window_length(scope)
    reach = length // 2 + 1 if scope.bidirectional else length  # half of it on each side
    return reach if slides(scope) and reach < scope.longest_context else None


def _sliding_blocks(model: Scope) -> list[bool]:
    windowed = window_length(model) > 0
    flags = model.flags(PATTERN, 0, first=FULL_FIRST in model.settings.defaults)
    return [windowed and flag for flag in flags]


def hub_length(config: Settings) -> int:
    return config.count("sliding_window", 0, most=MAX_POSITIONS)


def blocks_of_type(config: Settings, kind: str, default: list[bool]) -> list[bool]:
    """Which blocks `layer_types` says are of this kind, and not of full attention."""
    if config.get("layer_types") is None:
        return default
    types = config.items("layer_types", len(default))
    for each in types:
        if each not in (kind, FULL):
            raise unsupported("layer type", each, [kind, FULL])
    return [each == kind for each in types]


def every(period: int) -> Callable[[Settings], list[bool]]:
    """The last block of each period sees everything; with a period of 0, none does."""
    return lambda config: periodic(period, hub_block_count(config))


def translation(
    usual: Callable[[Settings], list[bool]], length: Callable[[Settings], int] = hub_length
) -> Translation:
    """`usual` says which blocks slide where a config has no `layer_types`."""

    def to_gguf(config: Settings) -> Keys:
        if not length(config):
            return {}
        sliding = blocks_of_type(config, SLIDING, usual(config))
        return {LENGTH: length(config), PATTERN: shortest_pattern(sliding)}

    return Translation(to_gguf=to_gguf, to_hub=_to_hub)


def _to_hub(model: Scope) -> Keys:
    if not window_length(model):
        return {}
    return {
        "use_sliding_window": True,
        "sliding_window": window_length(model),
        "layer_types": [SLIDING if slides(block) else FULL for block in model.blocks()],
    }
