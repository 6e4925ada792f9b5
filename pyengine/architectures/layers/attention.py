"""Grouped-query attention, whole and as steps from which a family can make a variant."""

from collections.abc import Callable

from pyengine.architectures.layers import rope
from pyengine.architectures.layers.heads import head_size, key_heads, query_heads
from pyengine.architectures.layers.norms import Norm, no_norm
from pyengine.architectures.layers.windows import window
from pyengine.architectures.scope import Scope
from pyengine.architectures.translation import Translation, biases
from pyengine.native import ops
from pyengine.native.graph import Value

GGUF_REFUSED = {"attention.clamp_kqv": [0], "attention.max_alibi_bias": [0]}


def attention(
    x: Value,
    scope: Scope,
    *,
    norm: Norm = no_norm,
    rotate: Callable[[Value, Scope], Value] | None = rope.rotate,
    scale: float | None = None,
    cap: float = 0.0,
) -> Value:
    """`norm`, then `rotate`, act on queries and keys. `scale` and `cap` act on their scores."""

    def positioned(heads: Value, norm_name: str) -> Value:
        heads = norm(heads, scope, norm_name)
        return rotate(heads, scope) if rotate else heads

    queries, keys, values = project(x, scope, query_heads(scope))
    cache = write_kv(positioned(keys, "attn_k_norm"), values, scope)
    mixed = attend(positioned(queries, "attn_q_norm"), cache, scope, scale, cap)
    return scope.linear(mixed, "attn_output", x.width)


def project(x: Value, scope: Scope, heads: int) -> list[Value]:
    """Queries of so many heads, keys and values, from three matrices or from one."""
    key_width = key_heads(scope) * head_size(scope)
    widths = {"attn_q": heads * head_size(scope), "attn_k": key_width, "attn_v": key_width}
    if scope.has("attn_qkv.weight"):
        return scope.linear(x, "attn_qkv", sum(widths.values())).split(*widths.values())
    return [scope.linear(x, name, width) for name, width in widths.items()]


def write_kv(keys: Value, values: Value, scope: Scope) -> ops.KeyValues:
    return ops.write_kv(
        keys, values, head_size(scope), window=window(scope), bidirectional=scope.bidirectional
    )


def attend(
    queries: Value, cache: ops.KeyValues, scope: Scope, scale: float | None = None, cap: float = 0.0
) -> Value:
    scope.settings.refuse(GGUF_REFUSED)
    return ops.attend(queries, cache, scale or head_size(scope) ** -0.5, cap=cap)


TRANSLATION = Translation(
    block_names={
        "self_attn.q_proj": "attn_q",
        "self_attn.k_proj": "attn_k",
        "self_attn.v_proj": "attn_v",
        "self_attn.q_norm": "attn_q_norm",
        "self_attn.k_norm": "attn_k_norm",
        "self_attn.o_proj": "attn_output",
    },
    refused={"add_cross_attention": [False]},
)
BIASES = biases("attention_bias", "attn_q", "attn_k", "attn_v", "attn_output")
