"""The header of a GGUF file, version 3.

The gguf package's writer wants whole tensors and is slow over a vocabulary, so the header is
packed here.
"""

import struct
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyengine.checkpoints.dtypes import DTYPES
from pyengine.checkpoints.gguf_reader import ARRAY, NUMBER_CODES, STRING
from pyengine.checkpoints.strings import pack_strings
from pyengine.checkpoints.tensor import Tensor

ALIGNMENT = 32
NUMBER_KINDS = {np.dtype(code): kind for kind, code in NUMBER_CODES.items()}


def gguf_header(metadata: Mapping[str, Any], tensors: Sequence[Tensor]) -> bytes:
    """What precedes the tensors' bytes, each of which must be padded to `ALIGNMENT`.

    NumPy's numbers keep their type. Python's take the one that llama.cpp expects of most keys.
    """
    metadata = {key: value for key, value in metadata.items() if key != "general.alignment"}
    parts = [struct.pack("<4sIQQ", b"GGUF", 3, len(tensors), len(metadata))]
    for key, value in metadata.items():
        kind, packed = pack(value)
        parts += [pack_strings([key]), struct.pack("<I", kind), packed]
    offset = 0
    for tensor in tensors:
        rank = len(tensor.shape)
        type_id = DTYPES[tensor.dtype].ggml_id
        entry = struct.pack(f"<I{rank}QIQ", rank, *reversed(tensor.shape), type_id, offset)
        parts += [pack_strings([tensor.name]), entry]
        offset += tensor.nbytes + -tensor.nbytes % ALIGNMENT
    header = b"".join(parts)
    return header + bytes(-len(header) % ALIGNMENT)


def pack(value: Any) -> tuple[int, bytes]:
    """The kind of a value, and its bytes."""
    if isinstance(value, str):
        return STRING, pack_strings([value])
    first = next(iter(value), "") if isinstance(value, Sequence) else None
    if isinstance(first, str):
        kind = STRING
        packed = pack_strings(value)
    elif isinstance(first, Sequence):
        kind = ARRAY
        packed = b"".join(pack(inner)[1] for inner in value)
    else:
        numbers = typed(value)
        kind = NUMBER_KINDS[numbers.dtype]
        packed = numbers.tobytes()
        if numbers.ndim == 0:
            return kind, packed
    return ARRAY, struct.pack("<IQ", kind, len(value)) + packed


def typed(value: Any) -> NDArray[Any]:
    numbers = np.asarray(value)
    if isinstance(value, np.ndarray | np.generic) or numbers.dtype == bool:
        return numbers
    if numbers.dtype.kind == "f":
        return numbers.astype(np.float32)
    narrow = numbers.astype(np.int32 if numbers.ndim or value < 0 else np.uint32)
    return narrow if np.array_equal(narrow, numbers) else numbers
