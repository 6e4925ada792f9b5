"""The feed-forward network, with a gate or without."""

from collections.abc import Mapping

from pyengine.architectures.scope import Scope
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Keys, Translation, biases
from pyengine.native import ops
from pyengine.native.graph import Value

WIDTH = "feed_forward_length"
ACTIVATION = "hidden_activation"
ACTIVATIONS: Mapping[str, ops.Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "relu2": "relu_squared",
}


def gated_feed_forward(x: Value, scope: Scope, width_key: str = WIDTH, suffix: str = "") -> Value:
    """`suffix` ends the names of its matrices, in a block that has two such networks."""
    width = scope.count(width_key)
    gate = scope.linear(x, f"ffn_gate{suffix}", width)
    up = scope.linear(x, f"ffn_up{suffix}", width)
    return scope.linear(activate(gate, scope) * up, f"ffn_down{suffix}", x.width)


def plain_feed_forward(x: Value, scope: Scope) -> Value:
    up = scope.linear(x, "ffn_up", scope.count(WIDTH))
    return scope.linear(activate(up, scope), "ffn_down", x.width)


def activate(x: Value, scope: Scope) -> Value:
    return ops.activate(x, scope.settings.choice(ACTIVATION, ACTIVATIONS, "silu"))


def activation(usual: str) -> Translation:
    """A GGUF states its activation only if that is not the family's `usual` one."""

    def to_gguf(config: Settings) -> Keys:
        is_usual = config.choice("hidden_act", ACTIVATIONS, usual) == ACTIVATIONS[usual]
        return {} if is_usual else {ACTIVATION: config.get("hidden_act")}

    def to_hub(model: Scope) -> Keys:
        return {"hidden_act": model.settings.get(ACTIVATION, usual)}

    return Translation(to_gguf=to_gguf, to_hub=to_hub)


TRANSLATION = Translation(
    block_names={"mlp.gate_proj": "ffn_gate", "mlp.up_proj": "ffn_up", "mlp.down_proj": "ffn_down"},
    to_gguf=lambda config: {WIDTH: config.count("intermediate_size")},
    to_hub=lambda model: {"intermediate_size": model.count(WIDTH)},
)
BIASES = biases("mlp_bias", "ffn_gate", "ffn_up", "ffn_down")
