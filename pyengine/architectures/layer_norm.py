"""The older kinds of decoder: with LayerNorm in place of RMSNorm, and with no gate either."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value


class LayerNormDecoder(Decoder):
    eps_key = "attention.layer_norm_epsilon"

    def norm(self, x: Value, weights: Parameters, name: str, size: int | None = None) -> Value:
        gain, bias = (weights.floats(f"{name}.{part}", x.width) for part in ("weight", "bias"))
        return ops.layer_norm(x, gain, self.eps) + bias


class UngatedDecoder(LayerNormDecoder):
    def feed_forward(self, x: Value, layer: Parameters) -> Value:
        inner = layer.linear(x, "ffn_up", self.inner_widths[layer.index])
        return layer.linear(ops.activate(inner, self.activation), "ffn_down", self.width)


class LayerNormTranslation(Translation):
    def settings(self, config: Settings) -> dict[str, Any]:
        keys = super().settings(config)
        keys[LayerNormDecoder.eps_key] = keys.pop(Decoder.eps_key)
        return keys
