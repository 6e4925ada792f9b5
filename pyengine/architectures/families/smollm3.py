"""SmolLM3: a Llama that leaves rope out of every fourth layer."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.families import llama, qwen2
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings, periodic
from pyengine.native.graph import Value

ROTATES, PERIOD = "attention.rope_pattern", 4


class Model(llama.Model):
    def configure(self) -> None:
        self.rotates = self.settings.pattern(ROTATES, self.layers, PERIOD)

    def rotate(self, x: Value, layer: Parameters) -> Value:
        return super().rotate(x, layer) if self.rotates[layer.index] else x


class Hub(qwen2.OptionalWindow):
    model_type = "smollm3"
    defaults = qwen2.OptionalWindow.defaults | {
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "sliding_window": None,
        "tie_word_embeddings": True,
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        rotates = self.rotates(config)
        unusual = {ROTATES: rotates} if rotates != periodic(PERIOD, len(rotates)) else {}
        return super().settings(config) | unusual

    def config(self, model: Decoder) -> dict[str, Any]:
        rotates = model.settings.pattern(ROTATES, model.layers, PERIOD)
        return super().config(model) | {"no_rope_layers": [*map(int, rotates)]}

    def rotates(self, config: Settings) -> list[bool]:
        """In spite of its name, `no_rope_layers` holds 1 where rope is used."""
        period = config.count("no_rope_layer_interval", PERIOD)
        return config.pattern("no_rope_layers", self.layers(config), period)

    def window(self, config: Settings) -> int:
        """A layer that `layer_types` calls sliding does slide, whatever the switch says."""
        if config.get("layer_types") is not None:
            config = Settings({"use_sliding_window": True}).over(config.values)
        return super().window(config)

    def default_slides(self, config: Settings) -> list[bool]:
        return [not rotates for rotates in self.rotates(config)]
