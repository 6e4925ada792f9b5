"""Qwen3-MoE: a Qwen3 with experts in place of the feed-forward network, in all blocks or some."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama, qwen2
from pyengine.architectures.family import Family
from pyengine.architectures.layers import experts, hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, ModelType, Translation
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    x = x + attention(rms_norm(x, scope, "attn_norm"), scope, norm=head_rms_norm)
    normed = rms_norm(x, scope, "ffn_norm")
    if is_dense(scope):
        return x + gated_feed_forward(normed, scope)
    return x + experts.mixture(normed, scope, experts.route(normed, scope))


def is_dense(scope: Scope) -> bool:
    return scope.has("ffn_gate.weight")


def to_gguf(config: Settings) -> Keys:
    return {experts.RENORMALIZE: config.flag("norm_topk_prob", False)}


def to_hub(model: Scope) -> Keys:
    return {
        "norm_topk_prob": model.settings.flag(experts.RENORMALIZE, True),
        "mlp_only_layers": [scope.index for scope in model.blocks() if is_dense(scope)],
    }


QWEN3_MOE = ModelType(
    "qwen3_moe",
    [
        *llama.LAYERS,
        hub_rope.TRANSLATION,
        windows.translation(windows.every(0), qwen2.window_length),
        experts.TRANSLATION,
        Translation(to_gguf=to_gguf, to_hub=to_hub),
    ],
    synonyms={"num_local_experts": "num_experts"},
    unread={"layer_types", "use_qk_norm"},
    defaults=qwen2.DEFAULTS
    | {"intermediate_size": 6144, "num_experts_per_tok": 8, "num_key_value_heads": 4},
)
FAMILY = Family(decoder(block), [QWEN3_MOE], defaults={rope.BASE: 1e6})
