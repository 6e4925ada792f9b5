"""Each token has an embedding for every layer, which a gate lets in at the end of its block."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import Settings
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value

PER_LAYER = "embedding_length_per_layer_input"
# For a family to add to its `layer_names`.
INPUT_NAMES = {
    "per_layer_input_gate": "inp_gate",
    "per_layer_projection": "proj",
    "post_per_layer_input_norm": "post_norm",
}


class LayerInputDecoder(Decoder):
    def configure(self) -> None:
        super().configure()
        self.per_layer_width = self.settings.count(PER_LAYER, 0)

    def embed(self) -> Value:
        x = super().embed()
        if size := self.per_layer_width:
            width = self.layers * size
            table = self.weights.tensor("per_layer_token_embd.weight", self.vocabulary_size, width)
            projected = self.weights.linear(x, "per_layer_model_proj", width) * self.width**-0.5
            projected = self.norm(projected, self.weights, "per_layer_proj_norm", size)
            inputs = (projected + ops.embed(table) * size**0.5) * 0.5**0.5
            self.layer_inputs: list[Value] = inputs.split(*[size] * self.layers)
        return x

    def block(self, x: Value, layer: Parameters) -> Value:
        x = super().block(x, layer)
        if self.per_layer_width:
            gate = ops.activate(layer.linear(x, "inp_gate", self.per_layer_width), self.activation)
            branch = layer.linear(gate * self.layer_inputs[layer.index], "proj", self.width)
            x = x + self.norm(branch, layer, "post_norm")
        return x


class LayerInputTranslation(Translation):
    names = Translation.names | {
        "embed_tokens_per_layer": "per_layer_token_embd",
        "per_layer_model_projection": "per_layer_model_proj",
        "per_layer_projection_norm": "per_layer_proj_norm",
    }

    def settings(self, config: Settings) -> dict[str, Any]:
        width = config.count("hidden_size_per_layer_input", 0)
        return super().settings(config) | {PER_LAYER: width}

    def config(self, model: Decoder) -> dict[str, Any]:
        return super().config(model) | {
            "hidden_size_per_layer_input": model.settings.count(PER_LAYER, 0),
            "vocab_size_per_layer_input": model.vocabulary_size,
        }
