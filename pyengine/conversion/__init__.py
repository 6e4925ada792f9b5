"""Quantizing a network, and writing it as GGUF or safetensors."""

from pyengine.conversion.encoding import quantized
from pyengine.conversion.output import Progress
from pyengine.conversion.recipes import QUANTIZE_TYPES
from pyengine.conversion.saving import convert, save

__all__ = ["QUANTIZE_TYPES", "Progress", "convert", "quantized", "save"]
