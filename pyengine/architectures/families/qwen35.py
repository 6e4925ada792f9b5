"""Qwen3.5: three blocks in four run the gated delta rule; the fourth gates Qwen3's attention."""

from pyengine.architectures.decoder import DECODER, DENSE, decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import (
    delta_net,
    feed_forward,
    hub_rope,
    norms,
    rope,
    sections,
    windows,
)
from pyengine.architectures.layers.attention import attend, project, write_kv
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.heads import full_head_size, head_size, query_heads
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.layers.windows import FULL
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings, periodic, shortest_pattern
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native import ops
from pyengine.native.graph import Value

RECURRENT = "attention.recurrent_layers"
INTERVAL = "full_attention_interval"
LINEAR = "linear_attention"
USUAL_SECTIONS = [11, 11, 10]


def block(x: Value, scope: Scope) -> Value:
    x = x + mix_tokens(rms_norm(x, scope, "attn_norm"), scope)
    return x + gated_feed_forward(rms_norm(x, scope, "post_attention_norm"), scope)


def mix_tokens(x: Value, scope: Scope) -> Value:
    if scope.shared(recurrent_blocks)[scope.index]:
        return delta_net.delta_net(x, scope)
    return gated_attention(x, scope)


def gated_attention(x: Value, scope: Scope) -> Value:
    """The projection gives each head a query, and then a gate for that head's result."""
    size = head_size(scope)
    both, keys, values = project(x, scope, 2 * query_heads(scope))
    queries = ops.take(both, 0, size, every=2 * size)
    gate = ops.take(both, size, 2 * size, every=2 * size)
    cache = write_kv(
        sections.rotate(head_rms_norm(keys, scope, "attn_k_norm"), scope), values, scope
    )
    mixed = attend(
        sections.rotate(head_rms_norm(queries, scope, "attn_q_norm"), scope), cache, scope
    )
    return scope.linear(mixed * ops.activate(gate, "sigmoid"), "attn_output", x.width)


def recurrent_blocks(model: Scope) -> list[bool]:
    return model.flags(RECURRENT, model.settings.count(INTERVAL, 4))


def to_gguf(config: Settings) -> Keys:
    usual = periodic(config.count(INTERVAL, 4), hub_block_count(config))
    recurrent = windows.blocks_of_type(config, LINEAR, usual)
    period = shortest_pattern(recurrent)
    return {INTERVAL: period} if period and period != recurrent else {RECURRENT: recurrent}


def to_hub(model: Scope) -> Keys:
    recurrent = recurrent_blocks(model)
    return {
        "layer_types": [LINEAR if recurrent[scope.index] else FULL for scope in model.blocks()],
        "partial_rotary_factor": model.shared(rope.Rope).size / full_head_size(model),
    }


# All but the feed-forward network.
LAYERS = (
    *DECODER,
    norms.RMS_NORM,
    norms.GAINS_AROUND_ZERO,
    feed_forward.activation("silu"),
    hub_rope.translation(partial=True),
    sections.translation(USUAL_SECTIONS),
    delta_net.TRANSLATION,
    Translation(
        block_names={"post_attention_layernorm": "post_attention_norm"},
        to_gguf=to_gguf,
        to_hub=to_hub,
        refused={"hidden_act": ["silu"]},
    ),
)
DEFAULTS = llama.DEFAULTS | {
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "partial_rotary_factor": 0.25,
}
GGUF_DEFAULTS = {
    rope.BASE: 1e7,
    rope.SIZE: rope.share_of_head(0.25),
    sections.SECTIONS: USUAL_SECTIONS,
}

QWEN3_5 = ModelType("qwen3_5_text", [*LAYERS, *DENSE], wrapper="qwen3_5", defaults=DEFAULTS)
FAMILY = Family(decoder(block), [QWEN3_5], defaults=GGUF_DEFAULTS)
