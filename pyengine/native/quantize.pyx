# cython: boundscheck=False, wraparound=False
# distutils: extra_compile_args = -O3
"""The quantizers of csrc/quantizers. A call releases the GIL; callers bring the threads."""

from libc.stdint cimport uint8_t

import numpy as np


cdef extern from "quantizers/encode.h" namespace "quantizers" nogil:
    struct Source:
        const char* name
        int bytes

    struct Target:
        const char* name
        int block_size
        int block_bytes
        float largest

    const Source* SOURCES
    const Target* TARGETS
    const int SOURCE_COUNT
    const int TARGET_COUNT

    bint encode_blocks "quantizers::encode"(
        const Source&, const uint8_t*, size_t, const Target&, uint8_t*
    )


SOURCE_TYPES = tuple([SOURCES[i].name.decode() for i in range(SOURCE_COUNT)])
TARGET_TYPES = tuple([TARGETS[i].name.decode() for i in range(TARGET_COUNT)])


def encode(const uint8_t[::1] data not None, str source_type, str target_type):
    if source_type not in SOURCE_TYPES or target_type not in TARGET_TYPES:
        raise ValueError(f"cannot encode {source_type} as {target_type}")
    cdef const Source* source = &SOURCES[<int>SOURCE_TYPES.index(source_type)]
    cdef const Target* target = &TARGETS[<int>TARGET_TYPES.index(target_type)]
    if data.shape[0] % (source.bytes * target.block_size):
        raise ValueError(
            f"{data.shape[0]} bytes of {source_type} are not whole blocks of {target_type}"
        )
    cdef size_t count = data.shape[0] // source.bytes
    blocks = np.empty(count // target.block_size * target.block_bytes, np.uint8)
    cdef uint8_t[::1] out = blocks
    cdef bint fits
    with nogil:
        fits = encode_blocks(source[0], &data[0], count, target[0], &out[0])
    if not fits:
        raise FloatingPointError(
            f"a weight is NaN, infinite or beyond {target.largest:g}, "
            f"the most that {target_type} holds"
        )
    return blocks
