"""The decoder with LayerNorm in place of RMSNorm, and its epsilon under that name."""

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


class LayerNormTranslation(Translation):
    def settings(self, config: Settings) -> dict[str, Any]:
        keys = super().settings(config)
        keys[LayerNormDecoder.eps_key] = keys.pop(Decoder.eps_key)
        return keys
