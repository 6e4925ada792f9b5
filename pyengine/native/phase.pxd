from libc.stdint cimport uint8_t

from pyengine.native.kernels cimport MAX_INPUTS, ROPE_AXES, RowCall, RowKernel, Target
from pyengine.native.team cimport Worker


# A step has a row for each token. The wanted tokens of all its sequences come first, so that work
# which only they need runs on a prefix. A sequence therefore has two runs: unwanted, then wanted.
cdef struct Run:
    int first_row, count, position
    int first_key, end_key  # all that its queries see

cdef struct Sequence:
    Run runs[2]
    uint8_t ***blocks  # for each kind of state, its pages or its one recurrent block

cdef struct Row:
    int token, position, token_type
    int first_key, end_key
    bint precise
    int rope_positions[ROPE_AXES]
    const float *given  # what stands in for the token's embedding, or NULL
    Sequence *sequence

cdef struct Step:
    Row *rows
    Sequence *sequences
    int row_count, wanted, sequence_count
    bint slow_prefetch
    float *summaries  # for attention that threads share by spans
    size_t summary_floats

cdef enum Indexing:
    BY_ROW, BY_TOKEN, BY_POSITION, BY_TYPE, GIVEN, PRIVATE

cdef struct Operand:
    size_t base, stride
    Indexing indexing

cdef struct Task:
    RowKernel kernel
    RowCall call
    Operand out
    Operand inputs[MAX_INPUTS]
    int input_count
    bint every_row, writes_kv
    int state_kind
    size_t state_offset


cdef class Binder:
    cdef object plan
    cdef Target target
    cdef object values
    cdef list kept
    cdef dict matrices

    cdef uint8_t *allocate(self, size_t size) except NULL
    cdef object view(self, object value)
    cdef object matrix(self, object weights)
    cdef Operand operand(self, object source) except *
    cdef void describe(self, Task *task, object operation) except *


cdef class Phase:
    cdef size_t scratch_bytes  # for each worker

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil


cdef inline int rows_for(const Step *step, bint every_row) noexcept nogil:
    return step.row_count if every_row else step.wanted


cdef inline float *locate(const Operand *operand, const Step *step, Worker *worker,
                          int row) noexcept nogil:
    if operand.indexing == PRIVATE:
        return <float *>(worker.values + operand.base)
    if operand.indexing == BY_TOKEN:
        row = step.rows[row].token
    elif operand.indexing == BY_POSITION:
        row = step.rows[row].rope_positions[0]
    elif operand.indexing == BY_TYPE:
        row = step.rows[row].token_type
    elif operand.indexing == GIVEN:
        return <float *>step.rows[row].given
    return <float *>(operand.base + operand.stride * row)
