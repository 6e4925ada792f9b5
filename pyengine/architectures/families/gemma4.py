"""Gemma 4: Gemma 3 with an embedding for each block, and last blocks that borrow their KV caches.

Blocks without a window have larger heads than the others. The 26B model has experts beside its
feed-forward networks.
"""

from dataclasses import replace

import numpy as np

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import gemma2, gemma3
from pyengine.architectures.family import Family
from pyengine.architectures.layers import experts, feed_forward, hub_rope, norms, rope, windows
from pyengine.architectures.layers.attention import attend, project, write_kv
from pyengine.architectures.layers.embeddings import vocabulary_size
from pyengine.architectures.layers.feed_forward import activate, gated_feed_forward
from pyengine.architectures.layers.heads import (
    KEY_HEADS,
    full_head_size,
    head_size,
    hub_head_size,
    hub_key_heads,
    key_heads,
    query_heads,
)
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.layers.windows import FULL, SLIDING
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings, periodic, unsupported
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native import ops
from pyengine.native.graph import Value, require
from pyengine.native.kernels import MAX_HEAD_SIZE

BORROWING = "attention.shared_kv_layers"
INPUT_WIDTH = "embedding_length_per_layer_input"
OUTPUT_SCALE = "layer_output_scale.weight"
PER_LAYER_KEYS = ("head_dim", "num_key_value_heads")
EXPERT_KEYS = {
    "num_experts": experts.COUNT,
    "top_k_experts": experts.CHOSEN,
    "moe_intermediate_size": experts.WIDTH,
}


def embed(model: Scope) -> Value:
    model.shared(block_inputs)  # made here, so that no block's operations include them
    return model.shared(gemma2.embed)


def block(x: Value, scope: Scope) -> Value:
    branch = sharing_attention(rms_norm(x, scope, "attn_norm"), scope)
    x = x + rms_norm(branch, scope, "post_attention_norm")
    branch = gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)
    if scope.settings.count(experts.COUNT, 0):
        branch = rms_norm(branch, scope, "post_ffw_norm_1") + routed_experts(x, scope)
    x = x + rms_norm(branch, scope, "post_ffw_norm")
    if inputs := scope.shared(block_inputs):
        own = inputs[scope.index]
        gate = activate(scope.linear(x, "inp_gate", own.width), scope)
        x = x + rms_norm(scope.linear(gate * own, "proj", x.width), scope, "post_norm")
    return x * float(scope.floats(OUTPUT_SCALE, 1)[0]) if scope.has(OUTPUT_SCALE) else x


def routed_experts(x: Value, scope: Scope) -> Value:
    """The router has a norm of its own, and a learned factor for each expert."""
    gain = scope.floats("ffn_gate_inp.scale", x.width) * np.float32(x.width**-0.5)
    normed = ops.rms_norm(x, gain, scope.settings.number(norms.RMS_EPS))
    scales = scope.floats("ffn_down_exps.scale", scope.settings.count(experts.COUNT))
    routing = experts.route(normed, scope, scales)
    mixed = experts.mixture(rms_norm(x, scope, "pre_ffw_norm_2"), scope, routing)
    return rms_norm(mixed, scope, "post_ffw_norm_2")


def block_inputs(model: Scope) -> list[Value]:
    """Each block's own embedding of the token, if the model has such."""
    size = model.settings.count(INPUT_WIDTH, 0)
    if not size:
        return []
    blocks = len(model.blocks())
    projected = model.linear(model.shared(gemma2.embed), "per_layer_model_proj", blocks * size)
    projected = rms_norm(projected * model.width**-0.5, model, "per_layer_proj_norm", size)
    embedded = model.embed("per_layer_token_embd.weight", vocabulary_size(model), blocks * size)
    inputs: Value = (projected + embedded * size**0.5) * 0.5**0.5
    return inputs.split(*[size] * blocks)


def sharing_attention(x: Value, scope: Scope) -> Value:
    """A block that has no KV cache takes the latest one of its kind, with a window or without."""
    caches = scope.shared(latest_caches)
    slides = windows.slides(scope)
    if scope.index < scope.shared(own_cache_count):
        queries, keys, values = project_own(x, scope)
        no_gain = np.ones(head_size(scope), np.float32)
        values = ops.rms_norm(values, no_gain, scope.settings.number(norms.RMS_EPS))
        keys = rope.rotate(head_rms_norm(keys, scope, "attn_k_norm"), scope)
        caches[slides] = write_kv(keys, values, scope)
    else:
        queries = project_queries(x, scope)
        scope.skip("attn_k", "attn_v")
    require(slides in caches, f"layer {scope.index} has no cache to borrow")
    queries = rope.rotate(head_rms_norm(queries, scope, "attn_q_norm"), scope)
    mixed = attend(queries, caches[slides], scope, scope.settings.number(gemma2.SCALE))
    return scope.linear(mixed, "attn_output", x.width)


def project_own(x: Value, scope: Scope) -> list[Value]:
    """Queries, keys and values. A full block with no matrix for values takes its keys for them."""
    if windows.slides(scope) or scope.has("attn_v.weight") or scope.has("attn_qkv.weight"):
        return project(x, scope, query_heads(scope))
    queries = project_queries(x, scope)
    keys = scope.linear(x, "attn_k", key_heads(scope) * head_size(scope))
    return [queries, keys, keys]


def project_queries(x: Value, scope: Scope) -> Value:
    if scope.has("attn_qkv.weight"):
        return project(x, scope, query_heads(scope))[0]
    return scope.linear(x, "attn_q", query_heads(scope) * head_size(scope))


def latest_caches(model: Scope) -> dict[bool, ops.KeyValues]:
    """By whether they slide. The blocks fill it in."""
    return {}


def own_cache_count(model: Scope) -> int:
    blocks = len(model.blocks())
    return blocks - model.settings.count(BORROWING, 0, most=blocks)


def full_block(config: Settings) -> Settings:
    """How the blocks without a window differ. The shapes then confirm it for each."""
    if "per_layer_config" in config.values:
        blocks = Settings(config.section("per_layer_config"))
        for index in blocks.values:
            for key in blocks.section(index).keys() - PER_LAYER_KEYS:
                raise unsupported("per_layer_config", key, PER_LAYER_KEYS)
        return Settings(blocks.section(str(hub_block_count(config) - 1)))
    heads = config.get("num_global_key_value_heads") if keys_are_values(config) else None
    return Settings({"head_dim": config.get("global_head_dim"), "num_key_value_heads": heads})


def full_block_head_size(config: Settings) -> int:
    return full_block(config).count("head_dim", hub_head_size(config), most=MAX_HEAD_SIZE)


def keys_are_values(config: Settings) -> bool:
    return config.flag("attention_k_eq_v", False)


def to_gguf(config: Settings) -> Keys:
    blocks = hub_block_count(config)
    slides = windows.blocks_of_type(config, SLIDING, periodic(gemma3.PERIOD, blocks))
    slides[-1] = False  # transformers insists on it
    window_heads = hub_key_heads(config)
    full_heads = full_block(config).count("num_key_value_heads", window_heads)
    borrowing = config.count("num_kv_shared_layers", 0, most=blocks)
    width = config.count("intermediate_size")
    borrowing_width = 2 * width if config.flag("use_double_wide_mlp", False) else width
    return {
        windows.PATTERN: slides,
        KEY_HEADS: [window_heads if each else full_heads for each in slides],
        "attention.key_length": full_block_head_size(config),
        "attention.value_length": full_block_head_size(config),
        "attention.key_length_swa": hub_head_size(config),
        "attention.value_length_swa": hub_head_size(config),
        "rope.dimension_count_swa": hub_head_size(config),
        gemma2.SCALE: 1.0,
        BORROWING: borrowing,
        INPUT_WIDTH: config.count("hidden_size_per_layer_input", 0),
        feed_forward.WIDTH: [width] * (blocks - borrowing) + [borrowing_width] * borrowing,
    }


def to_hub(model: Scope) -> Keys:
    blocks = model.blocks()
    first_full = next((scope for scope in blocks if not windows.slides(scope)), blocks[0])
    widths = {scope.count(feed_forward.WIDTH) for scope in blocks}
    return {
        "attention_k_eq_v": not first_full.has("attn_v.weight"),
        "global_head_dim": full_head_size(model),
        "head_dim": model.settings.count("attention.key_length_swa"),
        "hidden_size_per_layer_input": model.settings.count(INPUT_WIDTH, 0),
        "num_global_key_value_heads": key_heads(first_full),
        "num_key_value_heads": key_heads(blocks[0]),
        "num_kv_shared_layers": model.settings.count(BORROWING, 0),
        "use_double_wide_mlp": len(widths) > 1,
        "vocab_size_per_layer_input": vocabulary_size(model),
    }


def experts_to_gguf(config: Settings) -> Keys:
    if not config.flag("enable_moe_block", False):
        return {}
    return {key: config.count(hub_key) for hub_key, key in EXPERT_KEYS.items()}


def experts_to_hub(model: Scope) -> Keys:
    stated = {hub_key: model.settings.get(key) for hub_key, key in EXPERT_KEYS.items()}
    return stated | {"enable_moe_block": bool(stated["num_experts"])}


def promised(config: Settings) -> list[str]:
    return [OUTPUT_SCALE] if keys_are_values(config) else [OUTPUT_SCALE, "attn_v.weight"]


OWN = Translation(
    names={
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    },
    block_names={
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
        "layer_scalar": OUTPUT_SCALE,
    },
    to_gguf=to_gguf,
    to_hub=to_hub,
    promised=promised,
)
EXPERTS = Translation(
    block_names={
        **experts.names("experts").block_names,
        "router.proj": "ffn_gate_inp",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "post_feedforward_layernorm_1": "post_ffw_norm_1",
        "post_feedforward_layernorm_2": "post_ffw_norm_2",
    },
    to_gguf=experts_to_gguf,
    to_hub=experts_to_hub,
)
GEMMA4 = ModelType(
    "gemma4_text",
    [
        *gemma2.LAYERS,
        hub_rope.translation(by_layer=True, head_size=full_block_head_size),
        windows.translation(windows.every(gemma3.PERIOD)),
        OWN,
        EXPERTS,
    ],
    wrapper="gemma4",
    fused_experts=True,
    synonyms={"expert_intermediate_size": "moe_intermediate_size"},
    spellings=gemma2.SPELLINGS,
    unread={hub_rope.ORIGINAL, "query_pre_attn_scalar", "sliding_window_pattern"},
    defaults=gemma3.DEFAULTS
    | {
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "rope_parameters": {
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            SLIDING: {"rope_theta": 10000.0},
        },
        "sliding_window": 512,
    },
)
# The 12B model, whose other senses need no encoders.
UNIFIED = replace(
    GEMMA4,
    name="gemma4_unified_text",
    wrapper="gemma4_unified",
    unread={*GEMMA4.unread, "hidden_size_per_layer_input"},
    defaults={
        **GEMMA4.defaults,
        "hidden_size_per_layer_input": 0,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
    },
)
FAMILY = Family(
    decoder(block, embed=embed, head=gemma2.head),
    [GEMMA4, UNIFIED],
    defaults=gemma3.GGUF_DEFAULTS | {gemma2.SCALE: 1.0},
)
