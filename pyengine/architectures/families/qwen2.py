"""Qwen2 and 2.5: the plain decoder. Its queries, keys and values have biases."""

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation

Model = Decoder


class OptionalWindow(Translation):
    """A window that the config must switch on, for the layers from `max_window_layers` on."""

    window_period = 0
    defaults = Translation.defaults | {
        "max_position_embeddings": 32768,
        "max_window_layers": 28,
        "sliding_window": 4096,
    }

    def window(self, config: Settings) -> int:
        return super().window(config) if config.flag("use_sliding_window", False) else 0

    def default_slides(self, config: Settings) -> list[bool]:
        return [i >= config.count("max_window_layers", 0) for i in range(self.layers(config))]


class Hub(OptionalWindow):
    model_type = "qwen2"

    def promised(self, config: Settings) -> list[str]:
        return ["attn_q.bias", "attn_k.bias", "attn_v.bias"]
