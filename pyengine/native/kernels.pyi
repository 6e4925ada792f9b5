from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

class WeightType(NamedTuple):
    block_values: int
    block_bytes: int
    input_quantizer: str  # a row kernel's name; empty if activations stay floats
    input_floats: int  # the room that a block's inputs then take

TARGETS: tuple[str, ...]  # what this CPU can run, best first
TARGET: str  # the one in use
PAGE_TOKENS: int
MAX_HEAD_SIZE: int
MAX_ROPE_AXES: int
CACHE_TYPES: tuple[str, ...]
WEIGHT_TYPES: dict[str, WeightType]

def weight_types(target: str) -> dict[str, WeightType]:
    """WEIGHT_TYPES as it would be if that target were in use."""

def cache_head_bytes(kv_type: str, head_size: int) -> int:
    """The room that one head's keys and values take in a page."""

def all_finite(values: NDArray[np.float32]) -> bool: ...
def decode_blocks(
    dtype: str, data: NDArray[np.uint8], grid: NDArray[np.uint16]
) -> NDArray[np.float32]:
    """The values of whole blocks, without the GIL. `grid` is the type's codebook."""

def top_k(logits: NDArray[np.float32], k: int) -> NDArray[np.int32]:
    """The indices of the k largest, largest first, ties to the lower index.

    Raises FloatingPointError if a logit is NaN or +inf.
    """

def read_streams(data: NDArray[np.uint8], streams: int) -> int:
    """Read every cache line, without the GIL. Returns the number of bytes."""

def multiply_idly(floats: bool, rounds: int) -> float:
    """Multiply in float32 or int8, without the GIL. Returns the number of multiply-adds."""
