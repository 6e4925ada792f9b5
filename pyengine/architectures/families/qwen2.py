"""Qwen2 and 2.5: a Llama whose queries, keys and values have biases."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import ModelType, Translation, hub_block_count
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope)
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


def window_length(config: Settings) -> int:
    return windows.hub_length(config) if config.flag("use_sliding_window", False) else 0


def usual_windows(config: Settings) -> list[bool]:
    first = config.count("max_window_layers", 0)
    return [index >= first for index in range(hub_block_count(config))]


LAYERS = (*llama.LAYERS, hub_rope.TRANSLATION, windows.translation(usual_windows, window_length))
BIASES = Translation(promised=lambda config: ["attn_q.bias", "attn_k.bias", "attn_v.bias"])
DEFAULTS = llama.DEFAULTS | {
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
    "sliding_window": 4096,
}

QWEN2 = ModelType("qwen2", [*LAYERS, BIASES], defaults=DEFAULTS)
FAMILY = Family(decoder(block), [QWEN2], defaults={rope.BASE: 1e6})
