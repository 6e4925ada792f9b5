"""LFM2: most blocks replace Qwen3's attention by a gated convolution over the last few tokens."""

from pyengine.architectures.decoder import decoder
from pyengine.architectures.families import llama
from pyengine.architectures.family import Family
from pyengine.architectures.layers import convolution, feed_forward, hub_rope, rope, windows
from pyengine.architectures.layers.attention import attention
from pyengine.architectures.layers.feed_forward import gated_feed_forward
from pyengine.architectures.layers.heads import KEY_HEADS, hub_key_heads, key_heads
from pyengine.architectures.layers.norms import head_rms_norm, rms_norm
from pyengine.architectures.layers.windows import FULL
from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, ModelType, Translation, hub_block_count
from pyengine.native.graph import Value


def block(x: Value, scope: Scope) -> Value:
    normed = rms_norm(x, scope, "attn_norm")
    if attends(scope):
        x = x + attention(normed, scope, norm=head_rms_norm)
    else:
        x = x + convolution.short_convolution(normed, scope)
    return x + gated_feed_forward(rms_norm(x, scope, "ffn_norm"), scope)


def attends(scope: Scope) -> bool:
    return key_heads(scope, least=0) > 0


def to_gguf(config: Settings) -> Keys:
    blocks = range(hub_block_count(config))
    attending = config.get("full_attn_idxs", [*blocks])
    if not isinstance(attending, list):
        raise config.fault("full_attn_idxs", attending, "a list")
    convolves = windows.blocks_of_type(config, "conv", [i not in attending for i in blocks])
    return {
        KEY_HEADS: [0 if each else hub_key_heads(config) for each in convolves],
        feed_forward.WIDTH: inner_width(config),
    }


def inner_width(config: Settings) -> int:
    width = config.count("intermediate_size")
    if not config.flag("block_auto_adjust_ff_dim", True):
        return width
    width = 2 * width // 3
    if multiplier := config.number("block_ffn_dim_multiplier", 0):
        step = config.count("block_multiple_of", 256)
        return -(-int(multiplier * width) // step) * step
    return width


def to_hub(model: Scope) -> Keys:
    return {
        "block_auto_adjust_ff_dim": False,
        "layer_types": [FULL if attends(scope) else "conv" for scope in model.blocks()],
    }


OWN = Translation(
    names={"embedding_norm": "token_embd_norm"},
    block_names={
        "operator_norm": "attn_norm",
        "self_attn.q_layernorm": "attn_q_norm",
        "self_attn.k_layernorm": "attn_k_norm",
        "self_attn.out_proj": "attn_output",
        "ffn_norm": "ffn_norm",
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    },
    to_gguf=to_gguf,
    to_hub=to_hub,
)
LFM2 = ModelType(
    "lfm2",
    [*llama.LAYERS, hub_rope.TRANSLATION, convolution.TRANSLATION, OWN],
    wrapper="lfm2_vl",
    spellings={"rms_norm_eps": "norm_eps"},
    synonyms={"block_ff_dim": "intermediate_size", "tie_embedding": "tie_word_embeddings"},
    unread={"block_norm_eps", "hidden_act"},
    defaults={
        "block_ffn_dim_multiplier": 1.0,
        "conv_L_cache": 3,
        "max_position_embeddings": 128000,
        "norm_eps": 1e-5,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    },
)
FAMILY = Family(decoder(block, final_norm="token_embd_norm"), [LFM2], defaults={rope.BASE: 1e6})
