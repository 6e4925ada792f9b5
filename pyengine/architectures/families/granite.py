"""Granite: a Llama with four constant factors."""

from pyengine.architectures.families import llama
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.translation import Translation
from pyengine.native.graph import Value


class Model(llama.Model):
    refused = llama.Model.refused | {"rope.scaling.finetuned": [True]}  # false turns rope off

    def configure(self) -> None:
        self.score_scale = self.settings.number("attention.scale", self.score_scale)
        self.branch_scale = self.settings.number("residual_scale", 1.0)

    def embed(self) -> Value:
        return super().embed() * self.settings.number("embedding_scale", 1.0)

    def attention(self, x: Value, layer: Parameters) -> Value:
        return super().attention(x, layer) * self.branch_scale

    def feed_forward(self, x: Value, layer: Parameters) -> Value:
        return super().feed_forward(x, layer) * self.branch_scale

    def head(self, x: Value, *, precise: bool = False) -> Value:
        return super().head(x * (1 / self.settings.number("logit_scale")), precise=precise)


class Hub(Translation):
    model_type = "granite"
    numbers = Translation.numbers | {
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "logit_scale": "logits_scaling",
        "residual_scale": "residual_multiplier",
    }
    defaults = Translation.defaults | dict.fromkeys(numbers.values(), 1.0)
