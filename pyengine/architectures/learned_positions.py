"""The decoder with a learned embedding for each position in place of rope."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value

POSITION_TABLE = "position_embd.weight"


class PositionDecoder(Decoder):
    def embed(self) -> Value:
        rows = max(self.weights.rows(POSITION_TABLE), self.trained_context)
        table = self.weights.tensor(POSITION_TABLE, rows, self.width)
        return super().embed() + ops.embed(table, by="position")

    def rotate(self, x: Value, layer: Parameters) -> Value:
        return x

    @property
    def context_length(self) -> int:
        return self.trained_context

    @property
    def longest_context(self) -> int:
        return self.trained_context


class PositionTranslation(Translation):
    def rope(self, config: Settings, head_size: int, base: float | None) -> dict[str, Any]:
        return {}

    def config(self, model: Decoder) -> dict[str, Any]:
        config = super().config(model)
        del config["rope_parameters"]
        return config
