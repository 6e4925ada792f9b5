"""Llama and Mistral: the plain decoder. GGUF pairs adjacent values for rope; the hub, halves."""

from typing import Any, Literal

import numpy as np

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.tensors import Order
from pyengine.architectures.translation import BIASES, Translation
from pyengine.errors import UnsupportedModelError


class Model(Decoder):
    refused = Decoder.refused | {"expert_count": [0]}  # Mixtral goes by this name too

    @property
    def pairs(self) -> Literal["adjacent", "halves"]:
        return "halves" if self.hub_order else "adjacent"

    def gguf_order(self, name: str) -> Order | None:
        if not name.endswith(("attn_q.weight", "attn_q.bias", "attn_k.weight", "attn_k.bias")):
            return None
        rows = np.arange(self.weights.rows(name)).reshape(-1, self.head_size)
        rows[:, : self.rope.size] = rows[:, np.arange(self.rope.size).reshape(2, -1).T.ravel()]
        return Order(rows.ravel())


class Hub(Translation):
    model_type = "llama"
    partial_rope = True  # a NeMo archive may ask for it

    def config(self, model: Decoder) -> dict[str, Any]:
        if model.rope.size != model.head_size:
            raise UnsupportedModelError("transformers' rope turns all of a head. Save a GGUF.")
        windowed = model.window and self.model_type == "llama"
        return MistralHub().config(model) if windowed else super().config(model)


class MistralHub(Hub):
    model_type, wrapper = "mistral", "mistral3"
    defaults = Hub.defaults | {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    refused = Hub.refused | dict.fromkeys(BIASES, (False,))
    window_period = 0
