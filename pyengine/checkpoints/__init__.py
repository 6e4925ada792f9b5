"""Every container becomes one `Checkpoint`: metadata, and lazy, mapped, named tensors."""

from pyengine.checkpoints.checkpoint import Checkpoint
from pyengine.checkpoints.dtypes import DTYPES, byte_size
from pyengine.checkpoints.gguf_reader import StringArray
from pyengine.checkpoints.sources import (
    Check,
    Source,
    as_language_model,
    is_hub_id,
    open_adapter,
    open_checkpoint,
)
from pyengine.checkpoints.tensor import Tensor

__all__ = [
    "DTYPES",
    "Check",
    "Checkpoint",
    "Source",
    "StringArray",
    "Tensor",
    "as_language_model",
    "byte_size",
    "is_hub_id",
    "open_adapter",
    "open_checkpoint",
]
