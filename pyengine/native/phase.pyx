"""What all phases share: turning a plan's places and weights into addresses."""

from pyengine.native.kernels cimport address_of

import mmap

import numpy as np

from pyengine.native.graph import Value
from pyengine.native.weights import bind


def _lazy_zeros(size):
    """Committed as they are touched, and private across a fork."""
    return mmap.mmap(-1, size, access=mmap.ACCESS_COPY)


cdef class Binder:
    """Owns every piece of memory whose address it gives out."""

    def __init__(self, plan, Target target):
        self.plan = plan
        self.target = target
        self.kept = []
        self.matrices = {}
        self.values = _lazy_zeros(plan.buffers.shared_bytes)

    cdef uint8_t *allocate(self, size_t size) except NULL:
        """Zeros that share no cache line with anything else."""
        self.kept.append(_lazy_zeros(size) if size > 4 * mmap.PAGESIZE else bytearray(size + 256))
        return <uint8_t *>((<size_t>address_of(self.kept[-1]) + 127) // 128 * 128)

    cdef object view(self, object value):
        offset, stride = self.plan.place(value)
        shape = (self.plan.rows, value.width)
        return np.ndarray(shape, np.float32, self.values, offset, (stride, sizeof(float)))

    cdef object matrix(self, object weights):
        if id(weights) not in self.matrices:
            self.matrices[id(weights)] = bind(weights)
        return self.matrices[id(weights)]

    cdef Operand operand(self, object source) except *:
        if not isinstance(source, Value):
            return Operand(<size_t>address_of(source), 0, BY_ROW)
        cdef size_t offset, stride
        offset, stride = self.plan.place(source)
        if stride:
            return Operand(<size_t>address_of(self.values) + offset, stride, BY_ROW)
        return Operand(offset, 0, PRIVATE)

    cdef void describe(self, Task *task, object operation) except *:
        """Fill in all of a task but its kernel."""
        cdef int i
        task.every_row = operation in self.plan.every_row
        task.state_kind, task.state_offset = self.plan.state_places.get(operation, (0, 0))
        task.out = self.operand(operation.result)
        task.call.width = operation.width
        task.call.parts = operation.parts
        task.input_count = len(operation.inputs)
        for i, source in enumerate(operation.inputs):
            task.inputs[i] = self.operand(source)
        for i, size in enumerate(operation.sizes):
            task.call.sizes[i] = size
        for i, factor in enumerate(operation.factors):
            task.call.factors[i] = factor


cdef class Phase:
    """Every worker calls `run`, and then waits for the others."""

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        pass
