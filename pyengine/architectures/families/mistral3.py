"""Ministral 3: a Llama whose queries grow with position, but only past the original context."""

from typing import Any

from pyengine.architectures import hub_rope
from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import llama
from pyengine.architectures.settings import Settings


class Model(llama.Model):
    def configure(self) -> None:
        self.query_growth = self.settings.number("attention.temperature_scale", 0)

    @property
    def longest_context(self) -> int:
        """No operation scales by position, so the context ends where the growth would begin."""
        longest = super().longest_context
        return min(longest, self.rope.original_context) if self.query_growth else longest


class Hub(llama.MistralHub):
    model_type = "ministral3"
    partial_rope = False
    unread = llama.MistralHub.unread | {"layer_types"}
    defaults = llama.MistralHub.defaults | {
        "head_dim": 128,
        "max_position_embeddings": 262144,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "llama_4_scaling_beta": 0.1,
        },
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        stated = hub_rope.parameters(config)
        return super().settings(config) | {
            "attention.temperature_scale": stated.number("llama_4_scaling_beta", 0),
            "rope.scaling.original_context_length": hub_rope.original_context(stated),
        }

    def config(self, model: Decoder) -> dict[str, Any]:
        config = super().config(model)
        config["rope_parameters"] |= {
            "llama_4_scaling_beta": model.settings.number("attention.temperature_scale", 0),
            hub_rope.ORIGINAL: model.rope.original_context,
        }
        return config
