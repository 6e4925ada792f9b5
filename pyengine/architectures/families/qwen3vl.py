"""Qwen3-VL's text half: Qwen3 with rope in sections, whose first blocks get more of a picture."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import qwen2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import rope, sections
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.embeddings import embed_tokens
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import MAX_LAYERS, Settings
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.native import ops
from pyengine.native.graph import Value

DEEPSTACK = "n_deepstack_layers"
USUAL_SECTIONS = [24, 20, 20]


def inputs(model: Scope) -> list[Value]:
    """A token's embedding, then what is added after each of the first blocks: for text, zeros."""
    count = 1 + model.settings.count(DEEPSTACK, 0, most=MAX_LAYERS)
    row = ops.substitute(ops.pad(embed_tokens(model), count * model.width))
    return row.split(*[model.width] * count)


def block(x: Value, scope: Scope) -> Value:
    normed = rms_norm(x, scope, "attn_norm")
    x = x + attention(normed, scope, norm=head_rms_norm, rotate=sections.rotate)
    x = x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)
    _, *additions = scope.shared(inputs)
    return x + additions[scope.index] if scope.index < len(additions) else x


def to_gguf(config: Settings) -> Keys:
    tower = Settings(config.section("vision_config"))
    taps = tower.get("deepstack_visual_indexes", [8, 16, 24] if tower.values else [])
    return {DEEPSTACK: config.count(DEEPSTACK, len(taps) if isinstance(taps, list) else 0)}


QWEN3_VL = ModelType(
    "qwen3_vl_text",
    [
        *qwen2.LAYERS,
        sections.translation(USUAL_SECTIONS),
        Translation(
            to_gguf=to_gguf, to_hub=lambda model: {DEEPSTACK: model.settings.get(DEEPSTACK)}
        ),
    ],
    wrapper="qwen3_vl",
    defaults=qwen2.DEFAULTS
    | {"head_dim": 128, "max_position_embeddings": 128000, "rope_theta": 5e5},
)
FAMILY = Family(
    decoder(block, embed=lambda model: model.shared(inputs)[0]),
    [QWEN3_VL],
    defaults={rope.BASE: 5e6, sections.SECTIONS: USUAL_SECTIONS},
)
