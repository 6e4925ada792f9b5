"""The transformer decoder that every family starts from, and changes one method at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, NamedTuple

from pyengine.architectures.parameters import Parameters
from pyengine.architectures.rope import Rope, plain_angles
from pyengine.architectures.settings import MAX_HEADS, MAX_LAYERS, MAX_POSITIONS, Settings
from pyengine.architectures.tensors import Order
from pyengine.checkpoints import Tensor
from pyengine.native import ops
from pyengine.native.graph import Value
from pyengine.native.kernels import MAX_HEAD_SIZE

ACTIVATIONS: Mapping[str, ops.Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu_squared",
}


class Forward(NamedTuple):
    hidden: Value  # after the final norm
    logits: Value
    residuals: list[Value]  # after each layer


class Decoder:
    """Pre-norm blocks of rotary grouped-query attention and a gated feed-forward network."""

    eps_key = "attention.layer_norm_rms_epsilon"
    final_norm = "output_norm"
    default_activation = "silu"
    gated = True  # otherwise the activation is of the up projection itself
    default_window = 0
    window_period = 0  # the last layer of each period sees everything; with 0, none does
    fewest_key_heads = 1
    refused: ClassVar[dict[str, Sequence[Any]]] = {
        "attention.causal": [True],
        "attention.clamp_kqv": [0],
        "attention.max_alibi_bias": [0],
        "rope.scaling.alpha": [0],
        "rope.scaling.yarn_ext_factor": [1, -1],
        "rope.scaling.yarn_truncate": [True],
    }

    def __init__(
        self, settings: Settings, weights: Parameters, *, hub_order: bool, long: bool
    ) -> None:
        """`hub_order` says that rows lie as on the hub; `long` picks LongRoPE's regime."""
        settings.refuse(self.refused)
        self.settings, self.weights, self.hub_order, self.long = settings, weights, hub_order, long
        self.vocabulary_size = weights.rows("token_embd.weight")
        self.width = settings.count("embedding_length")
        self.layers = layers = settings.count("block_count", most=MAX_LAYERS)
        self.inner_widths = settings.counts("feed_forward_length", layers)
        self.activation = settings.choice("hidden_activation", ACTIVATIONS, self.default_activation)
        self.eps = settings.number(self.eps_key)

        self.heads = settings.count("attention.head_count", most=MAX_HEADS)
        self.key_heads = self._read_key_heads()
        self.head_size = settings.count(
            "attention.key_length", self.width // self.heads or None, most=MAX_HEAD_SIZE
        )
        self.score_scale: float = self.head_size**-0.5
        self.score_cap = self.logit_cap = 0.0

        self.trained_context = settings.count("context_length", most=MAX_POSITIONS)
        self.window = settings.count(
            "attention.sliding_window", self.default_window, least=0, most=MAX_POSITIONS
        )
        pattern = settings.pattern("attention.sliding_window_pattern", layers, self.window_period)
        self.slides = pattern if self.window else [False] * layers
        self.window_rope_base = settings.number("rope.freq_base_swa", 0)  # 0: as the other layers
        self.configure()

    def configure(self) -> None:
        """Read the family's own settings."""

    def forward(self) -> Forward:
        x, residuals = self.embed(), []
        for index in range(self.layers):
            x = self.block(x, self.weights.layer(index))
            residuals.append(x)
        hidden = self.norm(x, self.weights, self.final_norm)
        return Forward(hidden, self.head(hidden), residuals)

    def embed(self) -> Value:
        return ops.embed(self.embeddings)

    def block(self, x: Value, layer: Parameters) -> Value:
        x = x + self.attention(self.norm(x, layer, "attn_norm"), layer)
        return x + self.feed_forward(self.norm(x, layer, "ffn_norm"), layer)

    def attention(self, x: Value, layer: Parameters) -> Value:
        queries, keys, values = self.project(x, layer, self.heads)
        cache = self.write_kv(keys, values, layer)
        return layer.linear(self.attend(queries, cache, layer), "attn_output", self.width)

    def project(self, x: Value, layer: Parameters, query_heads: int) -> list[Value]:
        key_width = self.key_heads[layer.index] * self.head_size
        widths = {"attn_q": query_heads * self.head_size, "attn_k": key_width, "attn_v": key_width}
        if layer.has("attn_qkv.weight"):
            return layer.linear(x, "attn_qkv", sum(widths.values())).split(*widths.values())
        return [layer.linear(x, name, width) for name, width in widths.items()]

    def write_kv(self, keys: Value, values: Value, layer: Parameters) -> ops.KeyValues:
        keys = self.rotate(self.head_norm(keys, layer, "attn_k_norm"), layer)
        hides = self.slides[layer.index] and self.window < self.longest_context
        return ops.write_kv(keys, values, self.size(layer), window=self.window if hides else None)

    def attend(self, queries: Value, cache: ops.KeyValues, layer: Parameters) -> Value:
        queries = self.rotate(self.head_norm(queries, layer, "attn_q_norm"), layer)
        return ops.attend(queries, cache, self.score_scale, cap=self.score_cap)

    def head_norm(self, x: Value, layer: Parameters, name: str) -> Value:
        """What happens to queries and keys before they are rotated."""
        return x

    def rotate(self, x: Value, layer: Parameters) -> Value:
        own_angles = self.slides[layer.index] and self.window_rope_base
        angles = self.window_angles if own_angles else self.angles
        return ops.rope(x, angles, self.size(layer), pairs=self.pairs)

    def feed_forward(self, x: Value, layer: Parameters) -> Value:
        width = self.inner_widths[layer.index]
        if self.gated:
            gate, up = layer.linear(x, "ffn_gate", width), layer.linear(x, "ffn_up", width)
            inner = ops.activate(gate, self.activation) * up
        else:
            inner = ops.activate(layer.linear(x, "ffn_up", width), self.activation)
        return layer.linear(inner, "ffn_down", self.width)

    def norm(self, x: Value, weights: Parameters, name: str, size: int | None = None) -> Value:
        return ops.rms_norm(x, weights.floats(f"{name}.weight", size or x.width), self.eps)

    def head(self, x: Value, *, precise: bool = False) -> Value:
        if self.weights.has("output.weight"):
            logits = self.weights.linear(x, "output", self.vocabulary_size, precise=precise)
        else:
            logits = ops.linear(x, self.embeddings, precise=precise)
        return ops.soft_cap(logits, self.logit_cap) if self.logit_cap else logits

    def size(self, layer: Parameters) -> int:
        """The size of this layer's heads."""
        return self.head_size

    def gguf_order(self, name: str) -> Order | None:
        """How GGUF rearranges the hub's tensor of this name, if it does."""
        return None

    @property
    def pairs(self) -> Literal["adjacent", "halves"]:
        return "halves"

    @property
    def context_length(self) -> int:
        """The default. LongRoPE's is the original one, within which the model is at its best."""
        short = self.rope.original_context if self.rope.two_regimes else self.trained_context
        return min(short, self.longest_context)

    @property
    def longest_context(self) -> int:
        if self.rope.kind != "yarn":
            return self.trained_context
        stretched = min(int(self.rope.original_context * self.rope.factor), MAX_POSITIONS)
        return max(self.trained_context, stretched)

    @cached_property
    def embeddings(self) -> Tensor:
        return self.weights.tensor("token_embd.weight", self.vocabulary_size, self.width)

    @cached_property
    def rope(self) -> Rope:
        return Rope(self.settings, self.weights, self.head_size)

    @cached_property
    def angles(self) -> Value:
        return self.rope.angles(long=self.long)

    @cached_property
    def window_angles(self) -> Value:
        return plain_angles(self.window_rope_base, self.rope.size)

    def _read_key_heads(self) -> list[int]:
        key = "attention.head_count_kv"
        counts = self.settings.counts(key, self.layers, self.heads, least=self.fewest_key_heads)
        for count in filter(None, counts):
            if self.heads % count:
                raise self.settings.fault(key, count, f"a divisor of its {self.heads} heads")
        return counts
