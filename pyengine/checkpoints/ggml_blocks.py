"""Obsolete layouts of quantized blocks, and their rewriting into those of GGUF."""

import math

import numpy as np

from pyengine.checkpoints.files import Region
from pyengine.checkpoints.tensor import Bytes, Tensor

# Version 1 has neighbouring values in a byte. Version 2 pairs value j with j + 16, as GGUF does.
# Version 3 narrows the float32 scales to float16, and is GGUF's layout.
WIDE_SCALES = {"Q4_0": 1, "Q4_1": 2, "Q8_0": 1}  # how many of them start a block
OLD_BLOCK_BYTES = {"Q4_0": 20, "Q4_1": 24, "Q5_0": 22, "Q5_1": 24, "Q8_0": 36}


def is_obsolete(dtype: str, version: int) -> bool:
    return (version < 3 and dtype in WIDE_SCALES) or (version < 2 and dtype in OLD_BLOCK_BYTES)


def obsolete_size(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) // 32 * OLD_BLOCK_BYTES[dtype]


def upgraded(name: str, dtype: str, shape: tuple[int, ...], stored: Region, version: int) -> Tensor:
    return Tensor(
        name,
        dtype,
        shape,
        lambda: upgrade(stored.array(), dtype, version),
        verify=stored.file.verify,
    )


def upgrade(stored: Bytes, dtype: str, version: int) -> Bytes:
    blocks = stored.reshape(-1, OLD_BLOCK_BYTES[dtype])
    scale_bytes = 4 * WIDE_SCALES.get(dtype, 0)
    scales = blocks[:, :scale_bytes].copy().view(np.float32).astype(np.float16).view(np.uint8)
    result = np.hstack([scales, blocks[:, scale_bytes:]])
    if version == 1 and dtype != "Q8_0":  # the fifth bits of Q5 were always in the values' order
        first = result[:, -16:-8].copy()
        second = result[:, -8:].copy()
        result[:, -16::2] = (first & 0x0F) | (second << 4)
        result[:, -15::2] = (first >> 4) | (second & 0xF0)
    return result
