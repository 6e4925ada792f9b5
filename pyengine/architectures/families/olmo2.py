"""OLMo 2 and 3: norms follow each branch, and queries and keys are normalized as whole rows."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import ModelType, Translation
from pyengine.native.graph import Value

PERIOD = 4


def block(x: Value, scope: Scope) -> Value:
    x = x + rms_norm(attention(x, scope, norm=rms_norm), scope, "post_attention_norm")
    return x + rms_norm(gated_feed_forward(x, scope), scope, "post_ffw_norm")


NORMS = Translation(
    block_names={
        "post_attention_layernorm": "post_attention_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
)
DEFAULTS = llama.DEFAULTS | {"rms_norm_eps": 1e-5}

OLMO2 = ModelType("olmo2", [*llama.LAYERS, NORMS, hub_rope.TRANSLATION], defaults=DEFAULTS)
OLMO3 = ModelType(
    "olmo3",
    [
        *llama.LAYERS,
        NORMS,
        hub_rope.translation(by_layer=True),
        windows.translation(windows.every(PERIOD)),
    ],
    unread={hub_rope.ORIGINAL, "rope_local_base_freq"},
    defaults=DEFAULTS | {"rope_theta": 500000.0, "sliding_window": 4096},
)
FAMILY = Family(
    decoder(block),
    [OLMO2, OLMO3],
    defaults={
        rope.BASE: 500000.0,
        windows.PATTERN: PERIOD,
        # Windowed blocks have the same base, but no scaling.
        rope.WINDOW_BASE: lambda settings: settings.get(rope.BASE),
    },
)
