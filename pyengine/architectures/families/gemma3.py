"""Gemma 3: Gemma 2 with Qwen3's head norms. Five layers in six slide, with a rope of their own."""

from typing import ClassVar

from pyengine.architectures.families import gemma2, qwen3
from pyengine.architectures.hub_rope import ORIGINAL
from pyengine.architectures.settings import Settings, periodic


class Model(gemma2.Model, qwen3.Model):
    default_window, window_period = 0, 6
    layers_of_27b = 62
    default_caps: ClassVar[dict[str, float]] = {gemma2.LOGIT_CAP: 0.0}

    def configure(self) -> None:
        super().configure()
        self.window_rope_base = self.window_rope_base or 10000.0


class Hub(gemma2.Hub):
    model_type, wrapper = "gemma3_text", "gemma3"
    rope_by_layer = True
    unread: ClassVar[set[str]] = {ORIGINAL}
    defaults = gemma2.Hub.defaults | {
        **Model.default_caps,
        "max_position_embeddings": 131072,
        "rope_local_base_freq": 10000.0,
        "rope_theta": 1e6,
    }
    caps = Model.default_caps.keys()

    def default_slides(self, config: Settings) -> list[bool]:
        period = config.count("sliding_window_pattern", Model.window_period)
        return periodic(period, self.layers(config))
