"""How many heads a block's attention has, and of what size."""

from pyengine.architectures.layers.windows import slides
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_HEADS, Settings
from pyengine.architectures.translation import Keys, Translation
from pyengine.native.kernels import MAX_HEAD_SIZE

KEY_HEADS = "attention.head_count_kv"


def query_heads(scope: Scope) -> int:
    return scope.settings.count("attention.head_count", most=MAX_HEADS)


def key_heads(scope: Scope, *, least: int = 1) -> int:
    """A file may give 0 to a block that has no attention."""
    heads = query_heads(scope)
    count = scope.count(KEY_HEADS, heads, least=least)
    if count and heads % count:
        raise scope.settings.fault(KEY_HEADS, count, f"a divisor of its {heads} heads")
    return count


def head_size(scope: Scope) -> int:
    sizes = scope.shared(_head_sizes)
    return sizes[slides(scope)]


def full_head_size(model: Scope) -> int:
    """In the blocks that have no window."""
    usual = model.width // query_heads(model) or None
    return model.settings.count("attention.key_length", usual, most=MAX_HEAD_SIZE)


def _head_sizes(model: Scope) -> tuple[int, int]:
    """Without a window, then with one."""
    full = full_head_size(model)
    return full, model.settings.count("attention.key_length_swa", full, most=MAX_HEAD_SIZE)


def hub_head_size(config: Settings) -> int:
    usual = config.count("hidden_size") // config.count("num_attention_heads") or None
    return config.count("head_dim", usual, most=MAX_HEAD_SIZE)


def hub_key_heads(config: Settings) -> int:
    return config.count("num_key_value_heads", config.count("num_attention_heads"))


def _to_gguf(config: Settings) -> Keys:
    return {
        "attention.head_count": config.count("num_attention_heads", most=MAX_HEADS),
        KEY_HEADS: hub_key_heads(config),
        "attention.key_length": hub_head_size(config),
        "attention.value_length": hub_head_size(config),
    }


def _to_hub(model: Scope) -> Keys:
    return {
        "num_attention_heads": query_heads(model),
        "num_key_value_heads": max(key_heads(block, least=0) for block in model.blocks()),
        "head_dim": full_head_size(model),
    }


TRANSLATION = Translation(to_gguf=_to_gguf, to_hub=_to_hub)
