"""Phases whose kernels take one token at a time."""

from libc.stdint cimport uint8_t

from pyengine.native.kernels cimport PAGE, RowCall, address_of
from pyengine.native.phase cimport (BY_POSITION, BY_TOKEN, BY_TYPE, GIVEN, Binder, Operand, Phase,
                                    Row, Run, Sequence, Step, Task, locate, rows_for)
from pyengine.native.team cimport Worker, claim, share_start

from pyengine.native.graph import Kernel


cdef inline RowCall call_for(const Task *task, const Step *step, Worker *worker,
                             int row) noexcept nogil:
    cdef RowCall call = task.call
    cdef int i
    call.position = step.rows[row].position
    call.precise = step.rows[row].precise
    call.rope_positions = step.rows[row].rope_positions
    call.out = locate(&task.out, step, worker, row)
    for i in range(task.input_count):
        call.inputs[i] = locate(&task.inputs[i], step, worker, row)
    return call


cdef class RowPhase(Phase):
    """Takes each token through all of its operations, while the values are in the cache."""

    cdef Task *tasks
    cdef int count
    cdef bint every_row

    def __init__(self, Binder binder, operations):
        self.count = len(operations)
        self.tasks = <Task *>binder.allocate(self.count * sizeof(Task))
        cdef Task *task = self.tasks
        for operation in operations:
            binder.describe(task, operation)
            self.every_row |= task.every_row
            if operation.kernel is Kernel.EMBED:
                _bind_table(task, binder, operation.weights[0])
            elif operation.kernel is Kernel.WRITE_KV:
                task.kernel = binder.target.cache_format(binder.plan.kv_type).write_kv
                task.writes_kv = True
            else:
                task.kernel = binder.target.row_kernel(operation.kernel.value)
            if operation.kernel is Kernel.SUBSTITUTE:
                task.input_count = 2
                task.inputs[1] = Operand(0, 0, GIVEN)
            task += 1

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        cdef int row, i, rows = rows_for(step, self.every_row)
        cdef const Task *task
        cdef const Row *token
        cdef uint8_t *page
        cdef RowCall call
        for row in range(share_start(worker, worker.index, rows),
                         share_start(worker, worker.index + 1, rows)):
            token = &step.rows[row]
            for i in range(self.count):
                task = &self.tasks[i]
                if row < rows_for(step, task.every_row):
                    call = call_for(task, step, worker, row)
                    if task.writes_kv:
                        page = token.sequence.blocks[task.state_kind][token.position // PAGE]
                        call.state = page + task.state_offset
                    task.kernel(&call)


cdef void _bind_table(Task *task, Binder binder, object table) except *:
    matrix = binder.matrix(table)
    task.kernel = binder.target.weight_format(table.dtype).decode_row
    task.input_count = 2
    task.inputs[0] = Operand(<size_t>address_of(matrix.data), matrix.row_bytes,
                             [BY_TOKEN, BY_POSITION, BY_TYPE][task.call.sizes[0]])
    task.inputs[1] = binder.operand(matrix.grid)


cdef class RecurrentPhase(Phase):
    """Takes each part of each sequence's state through that sequence's tokens, in order."""

    cdef Task task

    def __init__(self, Binder binder, operations):
        [operation] = operations
        binder.describe(&self.task, operation)
        self.task.kernel = binder.target.row_kernel(operation.kernel.value)

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        cdef int number, row, parts = self.task.call.parts
        cdef Sequence *sequence
        cdef Run run
        cdef RowCall call
        while (number := claim(worker, step.sequence_count * parts)) >= 0:
            sequence = &step.sequences[number // parts]
            for run in sequence.runs[:2]:
                for row in range(run.first_row, run.first_row + run.count):
                    call = call_for(&self.task, step, worker, row)
                    call.state = sequence.blocks[self.task.state_kind][0] + self.task.state_offset
                    call.part = number % parts
                    self.task.kernel(&call)
