"""The header of a safetensors file."""

import json
from collections.abc import Sequence

from pyengine.checkpoints.tensor import Tensor


def safetensors_header(tensors: Sequence[Tensor]) -> bytes:
    """What precedes the tensors' bytes, which follow one another without padding."""
    index: dict[str, object] = {"__metadata__": {"format": "pt"}}
    start = 0
    for tensor in tensors:
        span = [start, start + tensor.nbytes]
        start += tensor.nbytes
        index[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": span}
    text = json.dumps(index, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
