"""Qwen3: each head's query and key is normalized before rope."""

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import qwen2
from pyengine.architectures.parameters import Parameters
from pyengine.native.graph import Value


class Model(Decoder):
    def head_norm(self, x: Value, layer: Parameters, name: str) -> Value:
        return self.norm(x, layer, name, self.size(layer))


class Hub(qwen2.OptionalWindow):
    model_type = "qwen3"
    defaults = qwen2.OptionalWindow.defaults | {"head_dim": 128}
