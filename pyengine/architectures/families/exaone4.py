"""EXAONE 4: norms follow each branch. In a model with windows, only the windowed blocks rotate."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama, olmo2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_POSITIONS, Settings, periodic
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native.graph import Value

PERIOD = 4


def block(x: Value, scope: Scope) -> Value:
    rotates = windows.slides(scope) or not windows.window_length(scope)
    attended = attention(x, scope, norm=head_rms_norm, rotate=rope.rotate if rotates else None)
    x = x + rms_norm(attended, scope, "post_attention_norm")
    return x + rms_norm(gated_feed_forward(x, scope), scope, "post_ffw_norm")


def window_length(config: Settings) -> int:
    """Only null means no windows. With 0, transformers still leaves rope out of full blocks."""
    if config.get("sliding_window") is None:
        return 0
    return config.count("sliding_window", most=MAX_POSITIONS)


def usual_windows(config: Settings) -> list[bool]:
    """Beside `layer_types` the pattern is not read, and may be letters such as "LLLG"."""
    listed = config.get("layer_types") is not None
    period = PERIOD if listed else config.count("sliding_window_pattern", PERIOD)
    return periodic(period, hub_block_count(config))


def state_lack_of_windows(model: Scope) -> Keys:
    """transformers assumes a window unless it is null, and then fails without `layer_types`."""
    if windows.window_length(model):
        return {}
    return {"sliding_window": None, "layer_types": [windows.FULL] * len(model.blocks())}


EXAONE4 = ModelType(
    "exaone4",
    [
        *llama.LAYERS,
        llama.UNBIASED,
        olmo2.NORMS,
        hub_rope.TRANSLATION,
        windows.translation(usual_windows, window_length),
        Translation(to_hub=state_lack_of_windows),
    ],
    defaults=llama.DEFAULTS
    | {"num_key_value_heads": 32, "rms_norm_eps": 1e-5, "sliding_window": 4096},
)
FAMILY = Family(decoder(block), [EXAONE4], defaults={rope.BASE: 1e6, windows.PATTERN: PERIOD})
