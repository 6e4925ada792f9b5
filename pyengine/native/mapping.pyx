"""A map of a file that the process survives when the file is truncated."""

from pyengine.native.kernels cimport address_of

import mmap


cdef extern from "mapping_guard.h":
    struct Guard

    Guard *start_guarding(const void *start, size_t size) except +
    void keep_guarding()
    void stop_guarding(Guard *guard)
    bint has_faulted(const Guard *guard)


cdef class _Guard:
    cdef Guard *guard

    def __init__(self, mapping):
        self.guard = start_guarding(address_of(mapping), len(mapping))

    def __dealloc__(self):
        if self.guard:
            stop_guarding(self.guard)

    @property
    def faulted(self):
        return has_faulted(self.guard)


class GuardedMap(mmap.mmap):
    # Python drops an object's attributes first, so the guard ends just before the mapping does.
    __slots__ = ("_guard",)

    faulted = property(lambda self: self._guard.faulted)


def renew_guard():
    keep_guarding()


def map_file(int descriptor):
    mapping = GuardedMap(descriptor, 0, access=mmap.ACCESS_READ)
    mapping._guard = _Guard(mapping)
    return mapping
