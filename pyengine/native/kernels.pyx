"""The kernels of each instruction set that this CPU can run, and the choice among them."""

from cpython.buffer cimport (PyBUF_C_CONTIGUOUS, PyBUF_WRITABLE, PyBuffer_Release,
                             PyObject_GetBuffer)

import os
from collections import namedtuple

import numpy as np

WeightType = namedtuple("WeightType", "block_values block_bytes input_quantizer input_floats")


cdef class Target:
    cdef RowKernel row_kernel(self, str name) except NULL:
        return self.kernels.row_kernels[<int>self._row_kernels[name]].run

    cdef const WeightFormat *weight_format(self, str name) except NULL:
        if self.weight_types[name] != WEIGHT_TYPES[name]:
            raise ValueError(f"The plan prepares the inputs of {name} for another target")
        return &self.kernels.weight_formats[<int>list(self.weight_types).index(name)]

    cdef const CacheFormat *cache_format(self, str name) except NULL:
        return &self.kernels.cache_formats[<int>CACHE_TYPES.index(name)]


cdef Target find_target(object name):
    if name not in _targets:
        raise ValueError(
            f"This CPU cannot run the target {name!r}. "
            f"Set PYENGINE_ISA to one of {', '.join(_targets)}, or leave it unset."
        )
    return _targets[name]


cdef uint8_t *address_of(object memory, size_t least=0, bint writable=False) except? NULL:
    """Valid while the caller keeps `memory` alive and open."""
    cdef Py_buffer view
    PyObject_GetBuffer(memory, &view, PyBUF_C_CONTIGUOUS | (PyBUF_WRITABLE if writable else 0))
    PyBuffer_Release(&view)
    if <size_t>view.len < least:
        raise ValueError(f"A buffer of {view.len} bytes was given where {least} are needed")
    return <uint8_t *>view.buf


cdef list _names(const void *table, size_t entry_bytes):
    """Of a table whose entries begin with a name, and whose last has none."""
    cdef list names = []
    while (<const char **>table)[0]:
        names.append((<const char **>table)[0].decode())
        table = <const char *>table + entry_bytes
    return names


cdef dict _weight_types(const WeightFormat *entry):
    types = {}
    for name in _names(entry, sizeof(WeightFormat)):
        types[name] = WeightType(entry.block_values, entry.block_bytes,
                                 entry.input_quantizer.decode(), entry.input_bytes // sizeof(float))
        entry += 1
    return types


cdef dict _runnable():
    cdef const Kernels **offered = runnable_targets()
    cdef Target target
    targets = {}
    while offered[0]:
        target = Target()
        target.kernels = offered[0]
        names = _names(target.kernels.row_kernels, sizeof(NamedKernel))
        target._row_kernels = {name: number for number, name in enumerate(names)}
        target.weight_types = _weight_types(target.kernels.weight_formats)
        targets[target.kernels.target.decode()] = target
        offered += 1
    return targets


def weight_types(target):
    return dict(find_target(target).weight_types)


cdef dict _targets = _runnable()
TARGETS = tuple(_targets)
TARGET = os.environ.get("PYENGINE_ISA") or TARGETS[0]
cdef const Kernels *_chosen = find_target(TARGET).kernels

PAGE_TOKENS = PAGE
MAX_HEAD_SIZE = LARGEST_HEAD
MAX_ROPE_AXES = ROPE_AXES
CACHE_TYPES = tuple(_names(_chosen.cache_formats, sizeof(CacheFormat)))
WEIGHT_TYPES = weight_types(TARGET)


def cache_head_bytes(str kv_type, int head_size):
    return find_target(TARGET).cache_format(kv_type).head_bytes(head_size)


def all_finite(values):
    values = np.ascontiguousarray(values, np.float32)
    return _chosen.all_finite(<const float *>address_of(values), values.size)


def decode_blocks(str dtype, data, grid):
    cdef const WeightFormat *kind = find_target(TARGET).weight_format(dtype)
    if data.nbytes % kind.block_bytes:
        raise ValueError(f"{data.nbytes} bytes are not whole blocks of {dtype}")
    cdef Py_ssize_t done = 0, blocks = data.nbytes // kind.block_bytes
    values = np.empty(blocks * kind.block_values, np.float32)
    cdef const uint8_t *stored = address_of(data)
    cdef float *out = <float *>address_of(values)
    cdef RowCall call
    call.inputs[1] = <const float *>address_of(grid)
    with nogil:
        while done < blocks:  # a call's width is only an int
            call.inputs[0] = <const float *>(stored + done * kind.block_bytes)
            call.out = out + done * kind.block_values
            call.width = min(blocks - done, 1024) * kind.block_values
            kind.decode_row(&call)
            done += 1024
    return values


def top_k(logits, k):
    logits = np.ascontiguousarray(logits, np.float32)
    indices = np.empty(min(k, logits.size), np.int32)
    cdef const float *values = <const float *>address_of(logits)
    cdef int32_t *found = <int32_t *>address_of(indices)
    if len(indices) and not _chosen.top_k(values, logits.size, len(indices), found):
        raise FloatingPointError("The logits are not finite")
    return indices


def read_streams(data, int streams):
    cdef const uint8_t *start = address_of(data)
    cdef size_t size = data.nbytes
    with nogil:
        _chosen.read_streams(start, size, streams)
    return size


def multiply_idly(bint floats, int rounds):
    cdef double count
    with nogil:
        count = _chosen.multiply_floats(rounds) if floats else _chosen.multiply_bytes(rounds)
    return count
