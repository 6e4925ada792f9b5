"""A layer that runs a gated convolution over the last few tokens in place of attention."""

from typing import Any

from pyengine.architectures.decoder import Decoder
from pyengine.architectures.parameters import Parameters
from pyengine.architectures.settings import MAX_TAPS
from pyengine.architectures.translation import Translation
from pyengine.native import ops
from pyengine.native.graph import Value


class ConvolutionDecoder(Decoder):
    """A family says which layers are a `short_convolution`."""

    def short_convolution(self, x: Value, layer: Parameters) -> Value:
        width, length = self.width, self.settings.count("shortconv.l_cache", most=MAX_TAPS)
        taps = layer.floats("shortconv.conv.weight", width, length)
        b, c, x = layer.linear(x, "shortconv.in_proj", 3 * width).split(width, width, width)
        mixed = layer.biased(ops.convolve(b * x, taps), "shortconv.conv")
        return layer.linear(c * mixed, "shortconv.out_proj", width)


class ConvolutionTranslation(Translation):
    counts = Translation.counts | {"shortconv.l_cache": "conv_L_cache"}
    layer_names = Translation.layer_names | {
        "conv.in_proj": "shortconv.in_proj",
        "conv.conv": "shortconv.conv",
        "conv.out_proj": "shortconv.out_proj",
    }

    def config(self, model: Decoder) -> dict[str, Any]:
        layers = map(model.weights.layer, range(model.layers))
        biased = any(layer.has("shortconv.conv.bias") for layer in layers)
        return super().config(model) | {"conv_bias": biased}
