"""The phase that multiplies: threads share strips of rows of one or more matrices."""

from libc.stdint cimport int32_t, uint8_t, uint16_t

from pyengine.native.kernels cimport Product, WeightFormat, address_of
from pyengine.native.phase cimport Binder, Phase, Step, Task, locate, rows_for
from pyengine.native.team cimport Worker, claim, share_start


# Each token has `slots` outputs. Each comes from the one matrix, or from a chosen expert.
cdef struct Matmul:
    Task task
    const WeightFormat *format
    Product shape
    const uint8_t **matrices
    int matrix_count, slots, input_step, strips

# One matrix, and the tokens that it meets in this step.
cdef struct Job:
    Product product
    const WeightFormat *format
    int first_strip


cdef class MatmulPhase(Phase):
    cdef Matmul *matmuls
    cdef int count, strip_rows
    cdef bint routed
    cdef size_t jobs_offset, lists_offset  # in a worker's scratch, after the kernel's own
    cdef public MatmulPhase following

    def __init__(self, Binder binder, operations):
        self.count = len(operations)
        self.strip_rows = binder.target.kernels.strip_rows
        self.matmuls = <Matmul *>binder.allocate(self.count * sizeof(Matmul))
        cdef Matmul *matmul = self.matmuls
        for operation in operations:
            self._bind(matmul, binder, operation)
            matmul += 1
        self.routed = any([len(operation.inputs) > 1 for operation in operations])
        uses = [binder.plan.rows * operation.sizes[0] for operation in operations]
        jobs = sum([len(operation.weights) for operation in operations]) + 1
        self.jobs_offset = binder.target.kernels.multiply_scratch_bytes(max(uses))
        self.lists_offset = self.jobs_offset + jobs * sizeof(Job)
        self.scratch_bytes = self.lists_offset + 2 * sum(uses) * sizeof(void *)

    cdef void _bind(self, Matmul *matmul, Binder binder, object operation) except *:
        cdef int i
        binder.describe(&matmul.task, operation)
        matmul.slots, matmul.input_step = operation.sizes
        matmul.matrix_count = len(operation.weights)
        matmul.matrices = <const uint8_t **>binder.allocate(matmul.matrix_count * sizeof(void *))
        for i, weights in enumerate(operation.weights):
            matrix = binder.matrix(weights)
            matmul.matrices[i] = address_of(matrix.data)
        matmul.format = binder.target.weight_format(weights.dtype)
        matmul.shape.grid = <const uint16_t *>address_of(matrix.grid)
        matmul.shape.rows = weights.shape[0]
        matmul.shape.columns = matrix.columns
        matmul.shape.row_bytes = matrix.row_bytes
        matmul.strips = (matmul.shape.rows - 1) // self.strip_rows + 1

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        cdef Job *jobs = <Job *>(worker.scratch + self.jobs_offset)
        cdef int total = self._list_jobs(step, worker, jobs)
        cdef int own_end = share_start(worker, worker.index + 1, total)
        cdef int strip
        cdef const Job *job
        cdef const uint8_t *upcoming
        while (strip := claim(worker, total)) >= 0:
            job = _job_of(jobs, strip)
            if worker.victim == 0 and strip + 1 < own_end:  # still in its own share
                upcoming = self._address(_job_of(job, strip + 1), strip + 1)
            elif self.following is not None and not self.following.routed:
                upcoming = self.following._first_weights(worker)
            else:
                upcoming = self._address(job, strip)
            job.format.multiply(&job.product, strip - job.first_strip, upcoming, worker.scratch)

    cdef int _list_jobs(self, const Step *step, Worker *worker, Job *jobs) noexcept nogil:
        """Each worker makes the same list, which is quicker than waiting for one to do it."""
        cdef void **lists = <void **>(worker.scratch + self.lists_offset)
        cdef const Matmul *matmul
        cdef Job *listed = jobs
        cdef Job *candidates
        cdef int i, j, total = 0
        for i in range(self.count):
            matmul = &self.matmuls[i]
            candidates = listed
            lists = _sort_tokens(matmul, step, worker, candidates, lists)
            for j in range(matmul.matrix_count):
                if candidates[j].product.tokens:
                    listed[0] = Job(candidates[j].product, matmul.format, total)
                    listed += 1
                    total += matmul.strips
        listed.first_strip = total
        return total

    cdef inline const uint8_t *_address(self, const Job *job, int strip) noexcept nogil:
        cdef size_t row = <size_t>(strip - job.first_strip) * self.strip_rows
        return job.product.weights + row * job.product.row_bytes

    cdef const uint8_t *_first_weights(self, Worker *worker) noexcept nogil:
        """The weights that this worker will read first."""
        cdef const Matmul *matmul = self.matmuls
        cdef int i, strip, total = 0
        for i in range(self.count):
            total += self.matmuls[i].strips
        strip = share_start(worker, worker.index, total)
        while strip >= matmul.strips:
            strip -= matmul.strips
            matmul += 1
        return matmul.matrices[0] + <size_t>strip * self.strip_rows * matmul.shape.row_bytes


cdef inline const Job *_job_of(const Job *job, int strip) noexcept nogil:
    while strip >= job[1].first_strip:
        job += 1
    return job


cdef inline int _slots(const Matmul *matmul, const Step *step, int row) noexcept nogil:
    """Without experts, a second slot is for the second term of a precise input."""
    return matmul.slots if matmul.task.input_count > 1 or step.rows[row].precise else 1


cdef inline int _chosen(const Matmul *matmul, const Step *step, Worker *worker, int row,
                        int slot) noexcept nogil:
    if matmul.task.input_count == 1:
        return 0
    return (<const int32_t *>locate(&matmul.task.inputs[1], step, worker, row))[slot]


cdef void **_sort_tokens(const Matmul *matmul, const Step *step, Worker *worker, Job *jobs,
                         void **lists) noexcept nogil:
    """Give each matrix its inputs and outputs, by a counting sort. Returns the unused lists."""
    cdef int i, row, slot, rows = rows_for(step, matmul.task.every_row)
    cdef Product *product
    for i in range(matmul.matrix_count):
        jobs[i].product = matmul.shape
        jobs[i].product.weights = matmul.matrices[i]
        jobs[i].product.slow_prefetch = step.slow_prefetch
    for row in range(rows):
        for slot in range(_slots(matmul, step, row)):
            jobs[_chosen(matmul, step, worker, row, slot)].product.tokens += 1
    for i in range(matmul.matrix_count):
        product = &jobs[i].product
        product.inputs = <const void **>lists
        product.outputs = <float **>lists + product.tokens
        lists += 2 * product.tokens
        product.tokens = 0
    for row in range(rows):
        for slot in range(_slots(matmul, step, row)):
            product = &jobs[_chosen(matmul, step, worker, row, slot)].product
            product.inputs[product.tokens] = (
                locate(&matmul.task.inputs[0], step, worker, row) + slot * matmul.input_step)
            product.outputs[product.tokens] = (
                locate(&matmul.task.out, step, worker, row) + slot * product.rows)
            product.tokens += 1
    return lists
