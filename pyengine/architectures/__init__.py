"""From a checkpoint to the operations of its forward pass."""

from pyengine.architectures.description import LoraSource, describe, require_supported
from pyengine.architectures.family import Forward
from pyengine.architectures.network import Network

__all__ = ["Forward", "LoraSource", "Network", "describe", "require_supported"]
