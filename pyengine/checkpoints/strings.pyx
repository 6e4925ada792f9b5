"""Runs of length-prefixed strings. A vocabulary is most of a header, and of the time to load."""

from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.unicode cimport PyUnicode_AsUTF8String, PyUnicode_DecodeUTF8
from libc.stdint cimport uint64_t
from libcpp.string cimport string


cdef inline uint64_t _length(const unsigned char *prefix, int width) noexcept:
    cdef uint64_t length = 0
    cdef int i
    for i in range(width):
        length |= <uint64_t>prefix[i] << 8 * i
    return length


def end_of_strings(data, size_t position, size_t count, unsigned width):
    cdef Py_buffer view
    PyObject_GetBuffer(data, &view, PyBUF_SIMPLE)
    cdef size_t size = view.len
    cdef uint64_t length
    try:
        for _ in range(count):
            if position + width > size:
                return position + width
            length = _length(<const unsigned char *>view.buf + position, width)
            position += width
            if length > size - position:
                return <object>position + <object>length
            position += length
        return position
    finally:
        PyBuffer_Release(&view)


def decode_strings(bytes encoded, unsigned width):
    cdef const char *data = encoded
    cdef size_t position = 0, size = len(encoded)
    cdef uint64_t length
    while position + width <= size:
        length = _length(<const unsigned char *>data + position, width)
        position += width
        length = min(length, size - position)
        yield PyUnicode_DecodeUTF8(data + position, length, "replace")
        position += length


def pack_strings(strings):
    cdef string packed
    cdef bytes encoded
    cdef int i
    for text in strings:
        encoded = PyUnicode_AsUTF8String(text)
        for i in range(8):
            packed.push_back(<char>(<uint64_t>len(encoded) >> 8 * i))
        packed.append(<const char *>encoded, len(encoded))
    return packed
