from libc.stdint cimport int64_t, uint8_t

from pyengine.native.phase cimport Binder, Row, Sequence, Step


cdef class StepBuilder:
    cdef Step step
    cdef object plan
    cdef Binder binder
    cdef bint bidirectional
    cdef list input_buffers, kept, scratch_pages
    cdef int pages_taken
    cdef int64_t token_limit, position_limit, type_limit, given_width

    cdef void build(self, segments, inputs) except *
    cdef void _count(self, segments) except *
    cdef void _place_runs(self, Sequence *sequence, segment, int wanted_row,
                          int unwanted_row) except *
    cdef Row *_row(self, Sequence *sequence, int index) noexcept
    cdef void _place_tokens(self, Sequence *sequence, segment) except *
    cdef void _place_key_ranges(self, Sequence *sequence, segment) except *
    cdef void _place_rope_positions(self, Sequence *sequence, segment) except *
    cdef void _place_token_types(self, Sequence *sequence, segment) except *
    cdef void _place_given_rows(self, Sequence *sequence, segment) except *
    cdef void _place_state(self, Sequence *sequence, segment) except *
    cdef void _place_scratch_pages(self, Sequence *sequence, int tokens) except *
    cdef void _fill_inputs(self, inputs) except *
    cdef uint8_t **_pointers(self, size_t count) except NULL
