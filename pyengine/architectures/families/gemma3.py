"""Gemma 3: Gemma 2 with Qwen3's head norms. Five blocks in six slide, with a rope of their own."""

from functools import partial

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import gemma2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import feed_forward, hub_rope, norms, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings, periodic
from pyengine.architectures.translation import ModelType, hub_block_count
from pyengine.native.graph import Value

PERIOD = 6


def block(x: Value, scope: Scope) -> Value:
    scale = scope.settings.number(gemma2.SCALE)
    branch = attention(rms_norm(x, scope, "attn_norm"), scope, norm=head_rms_norm, scale=scale)
    x = x + rms_norm(branch, scope, "post_attention_norm")
    branch = gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)
    return x + rms_norm(branch, scope, "post_ffw_norm")


def usual_windows(config: Settings) -> list[bool]:
    return periodic(config.count("sliding_window_pattern", PERIOD), hub_block_count(config))


DEFAULTS = gemma2.DEFAULTS | {
    "max_position_embeddings": 131072,
    "rope_local_base_freq": 10000.0,
    "rope_theta": 1e6,
}
GGUF_DEFAULTS = {
    feed_forward.ACTIVATION: gemma2.GELU,
    rope.BASE: 1e6,
    rope.WINDOW_BASE: 10000.0,
    windows.PATTERN: PERIOD,
}

GEMMA3 = ModelType(
    "gemma3_text",
    [
        *gemma2.LAYERS,
        gemma2.SCORE_SCALE,
        norms.GAINS_AROUND_ZERO,
        hub_rope.translation(by_layer=True),
        windows.translation(usual_windows),
    ],
    wrapper="gemma3",
    spellings=gemma2.SPELLINGS,
    unread={hub_rope.ORIGINAL},
    defaults=DEFAULTS,
)
FAMILY = Family(
    decoder(block, embed=gemma2.embed, head=gemma2.head),
    [GEMMA3],
    defaults=GGUF_DEFAULTS | {gemma2.SCALE: partial(gemma2.usual_scale, blocks_of_27b=62)},
)
