"""The types that a tensor's values can be stored in."""

import math
from typing import NamedTuple


class Dtype(NamedTuple):
    ggml_id: int | None
    block_values: int
    block_bytes: int
    numpy: str | None = None


DTYPES = {
    "F64": Dtype(28, 1, 8, "float64"),
    "F32": Dtype(0, 1, 4, "float32"),
    "F16": Dtype(1, 1, 2, "float16"),
    "BF16": Dtype(30, 1, 2),
    "I64": Dtype(27, 1, 8, "int64"),
    "I32": Dtype(26, 1, 4, "int32"),
    "I16": Dtype(25, 1, 2, "int16"),
    "I8": Dtype(24, 1, 1, "int8"),
    "U8": Dtype(None, 1, 1, "uint8"),
    "BOOL": Dtype(None, 1, 1, "bool"),
    "Q1_0": Dtype(41, 128, 18),
    "Q4_0": Dtype(2, 32, 18),
    "Q4_1": Dtype(3, 32, 20),
    "Q5_0": Dtype(6, 32, 22),
    "Q5_1": Dtype(7, 32, 24),
    "Q8_0": Dtype(8, 32, 34),
    "Q2_K": Dtype(10, 256, 84),
    "Q3_K": Dtype(11, 256, 110),
    "Q4_K": Dtype(12, 256, 144),
    "Q5_K": Dtype(13, 256, 176),
    "Q6_K": Dtype(14, 256, 210),
    "Q8_K": Dtype(15, 256, 292),
    "IQ1_S": Dtype(19, 256, 50),
    "IQ1_M": Dtype(29, 256, 56),
    "IQ2_XXS": Dtype(16, 256, 66),
    "IQ2_XS": Dtype(17, 256, 74),
    "IQ2_S": Dtype(22, 256, 82),
    "IQ3_XXS": Dtype(18, 256, 98),
    "IQ3_S": Dtype(21, 256, 110),
    "IQ4_NL": Dtype(20, 32, 18),
    "IQ4_XS": Dtype(23, 256, 136),
    "TQ1_0": Dtype(34, 256, 54),
    "TQ2_0": Dtype(35, 256, 66),
    "MXFP4": Dtype(39, 32, 17),
    "NVFP4": Dtype(40, 64, 36),
}
BY_GGML_ID = {dtype.ggml_id: name for name, dtype in DTYPES.items() if dtype.ggml_id is not None}
# NumPy has no bfloat16 of its own; PyTorch, zarr and ml_dtypes all use this name for it.
BY_NUMPY_NAME = {dtype.numpy: name for name, dtype in DTYPES.items() if dtype.numpy} | {
    "bfloat16": "BF16"
}


def byte_size(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) // DTYPES[dtype].block_values * DTYPES[dtype].block_bytes
