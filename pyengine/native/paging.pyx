"""Taking the page faults of mapped weights ahead of the first step, on a core that is idle."""

from libc.stdint cimport uint8_t
from libcpp.atomic cimport atomic

from pyengine.native.kernels cimport address_of

from threading import Thread

import numpy as np

cdef extern from *:
    """
    #define touch(address) ((void)*(const volatile uint8_t *)(address))
    """
    void touch(const uint8_t *) nogil

cdef enum:
    PAGE_BYTES = 4096


cdef class PagingIn:
    cdef list arrays
    cdef object thread
    cdef atomic[int] stopped

    def __init__(self, arrays):
        self.arrays = list(arrays)

    def __enter__(self):
        self.thread = Thread(target=self._read, name="pyengine-paging")
        self.thread.start()

    def __exit__(self, *error):
        self.stopped.store(1)
        self.thread.join()

    def _read(self):
        # Listed first, since each return to Python would wait for the caller to let go of the GIL.
        spans = [(<size_t>address_of(array), array.nbytes) for array in self.arrays]
        table = np.array(spans, np.uintp)
        cdef const size_t *span = <const size_t *>address_of(table)
        cdef const size_t *end = span + 2 * <size_t>len(spans)
        cdef size_t offset
        with nogil:
            while span < end:
                offset = 0
                while offset < span[1] and not self.stopped.load():
                    touch(<const uint8_t *>span[0] + offset)
                    offset += PAGE_BYTES
                span += 2
