"""From a caller's segments to the step that kernels read. All that they trust is checked here."""

from libc.stdint cimport int32_t

from pyengine.native.kernels cimport PAGE, ROPE_AXES, address_of
from pyengine.native.phase cimport Binder, Run

import numpy as np

from pyengine.native.graph import Kernel

cdef enum:
    SUMMARY_FLOATS = 4 << 20
    MAX_POSITIONS = 1 << 30


cdef class StepBuilder:
    def __init__(self, Binder binder):
        self.plan = plan = binder.plan
        self.step.rows = <Row *>binder.allocate(plan.rows * sizeof(Row))
        self.step.sequences = <Sequence *>binder.allocate(plan.rows * sizeof(Sequence))
        self.step.summaries = <float *>binder.allocate(SUMMARY_FLOATS * sizeof(float))
        self.step.summary_floats = SUMMARY_FLOATS
        self.input_buffers = [binder.view(value) for value in plan.inputs]
        self.given_width = plan.given_width
        self.binder = binder
        self.bidirectional = plan.bidirectional
        self.scratch_pages = []
        limits = [MAX_POSITIONS] * 3  # for each of ops.TableKey
        for phase in plan.phases:
            for operation in phase.operations:
                if operation.kernel is Kernel.EMBED:
                    [key] = operation.sizes
                    limits[key] = min(limits[key], operation.weights[0].shape[0])
        self.token_limit, self.position_limit, self.type_limit = limits

    cdef void build(self, segments, inputs) except *:
        """Lay out the rows: all the wanted ones, then the rest."""
        self._count(segments)
        self.kept = []  # the memory that the step points into
        self.pages_taken = 0
        cdef Sequence *sequence = self.step.sequences
        cdef int wanted_row = 0, unwanted_row = self.step.wanted
        for segment in segments:
            self._place_runs(sequence, segment, wanted_row, unwanted_row)
            unwanted_row += sequence.runs[0].count
            wanted_row += sequence.runs[1].count
            self._place_tokens(sequence, segment)
            if segment.key_ranges is not None:
                self._place_key_ranges(sequence, segment)
            if segment.rope_positions is not None:
                self._place_rope_positions(sequence, segment)
            if len(segment.token_types):
                self._place_token_types(sequence, segment)
            self._place_given_rows(sequence, segment)
            if self.bidirectional:
                self._place_scratch_pages(sequence, len(segment.tokens))
            else:
                self._place_state(sequence, segment)
            sequence += 1
        self._fill_inputs(inputs)

    cdef void _count(self, segments) except *:
        count = wanted = 0
        for segment in segments:
            if not len(segment.tokens) or not 0 <= segment.wanted <= len(segment.tokens):
                raise ValueError(f"{segment.wanted} of {len(segment.tokens)} tokens are wanted")
            end = segment.position + len(segment.tokens)
            limit = self.position_limit if segment.rope_positions is None else MAX_POSITIONS
            if segment.position < 0 or end > limit:
                raise ValueError(f"Positions {segment.position} to {end} are out of range")
            if self.bidirectional and segment.position:
                raise ValueError("An encoder takes each sequence whole, from position 0")
            count += len(segment.tokens)
            wanted += segment.wanted
        if count > self.plan.rows:
            raise ValueError(f"A step takes at most {self.plan.rows} tokens, not {count}")
        self.step.row_count = count
        self.step.wanted = wanted
        self.step.sequence_count = len(segments)

    cdef void _place_runs(self, Sequence *sequence, segment, int wanted_row,
                          int unwanted_row) except *:
        cdef int start = segment.position, end = start + len(segment.tokens)
        cdef int wanted = segment.wanted, unwanted = end - start - wanted
        if self.bidirectional:
            sequence.runs[0] = Run(unwanted_row, unwanted, start + wanted, 0, end)
            sequence.runs[1] = Run(wanted_row, wanted, start, 0, end)
        else:
            sequence.runs[0] = Run(unwanted_row, unwanted, start, 0, start + unwanted)
            sequence.runs[1] = Run(wanted_row, wanted, start + unwanted, 0, end)

    cdef Row *_row(self, Sequence *sequence, int index) noexcept:
        """Of the token at `index` in the sequence's segment."""
        cdef const Run *early = &sequence.runs[self.bidirectional]
        cdef const Run *late = &sequence.runs[not self.bidirectional]
        if index < early.count:
            return &self.step.rows[early.first_row + index]
        return &self.step.rows[late.first_row + index - early.count]

    cdef void _place_tokens(self, Sequence *sequence, segment) except *:
        """As plain text, with the position on every rope axis."""
        cdef Row *row
        cdef int index, axis, start = segment.position, end = start + len(segment.tokens)
        cdef int precise = end - start if segment.precise is None else segment.precise
        for index, token in enumerate(segment.tokens):
            if not 0 <= token < self.token_limit:
                raise ValueError(f"Token id {token} is not between 0 and {self.token_limit - 1}")
            row = self._row(sequence, index)
            row.token = token
            row.token_type = 0
            row.precise = index < precise
            row.position = start + index
            row.first_key = 0
            row.end_key = end if self.bidirectional else row.position + 1
            for axis in range(ROPE_AXES):
                row.rope_positions[axis] = row.position
            row.given = NULL
            row.sequence = sequence

    cdef void _place_key_ranges(self, Sequence *sequence, segment) except *:
        ranges = _table(segment.key_ranges, len(segment.tokens), "key_ranges")
        if ranges.shape[1] != 2:
            raise ValueError("A key range is a first position and an end")
        cdef const int32_t *keys = <const int32_t *>address_of(ranges)
        cdef int index, end = segment.position + len(segment.tokens)
        cdef Row *row
        for index in range(len(ranges)):
            row = self._row(sequence, index)
            row.first_key = keys[2 * index]
            row.end_key = keys[2 * index + 1]
            if not 0 <= row.first_key <= row.position < row.end_key <= end:
                raise ValueError(
                    f"Position {row.position} cannot attend to {row.first_key}:{row.end_key}")
        for index in range(2):
            sequence.runs[index].first_key = ranges[:, 0].min()
            sequence.runs[index].end_key = ranges[:, 1].max()

    cdef void _place_rope_positions(self, Sequence *sequence, segment) except *:
        positions = _table(segment.rope_positions, len(segment.tokens), "rope_positions")
        cdef int index, axis, axes = positions.shape[1]
        if not 0 < axes <= ROPE_AXES:
            raise ValueError(f"Rope has 1 to {ROPE_AXES} axes, not {axes}")
        if positions.min() < 0 or positions.max() >= self.position_limit:
            raise ValueError("Rope positions are out of range")
        cdef const int32_t *values = <const int32_t *>address_of(positions)
        cdef Row *row
        for index in range(len(positions)):
            row = self._row(sequence, index)
            for axis in range(ROPE_AXES):  # the axes that are not given follow the first
                row.rope_positions[axis] = values[index * axes + (axis if axis < axes else 0)]

    cdef void _place_token_types(self, Sequence *sequence, segment) except *:
        cdef int index
        if len(segment.token_types) != len(segment.tokens):
            raise ValueError("token_types needs an entry for each token")
        for index, token_type in enumerate(segment.token_types):
            if not 0 <= token_type < self.type_limit:
                raise ValueError(f"The model has no token type {token_type}")
            self._row(sequence, index).token_type = token_type

    cdef void _place_given_rows(self, Sequence *sequence, segment) except *:
        cdef const float *values
        cdef int index
        for first, rows in segment.given_rows:
            rows = np.ascontiguousarray(rows, np.float32)
            if not self.given_width:
                raise ValueError("This model takes no rows in place of tokens")
            if rows.shape[1:] != (self.given_width,):
                raise ValueError(f"Given rows must be {self.given_width} wide, not {rows.shape}")
            if not 0 <= first <= len(segment.tokens) - len(rows):
                raise ValueError(f"{len(rows)} given rows from {first} on lie outside the segment")
            self.kept.append(rows)
            values = <const float *>address_of(rows)
            for index in range(len(rows)):
                self._row(sequence, first + index).given = values + index * self.given_width

    cdef void _place_state(self, Sequence *sequence, segment) except *:
        block_bytes = self.plan.layout.block_bytes
        cdef int number, index
        cdef size_t size
        sequence.blocks = <uint8_t ***>self._pointers(len(block_bytes))
        for number, (kind, size) in enumerate(block_bytes.items()):
            used = kind.blocks_used(segment.position, segment.position + len(segment.tokens))
            blocks = segment.blocks[kind]
            sequence.blocks[number] = self._pointers(used.stop)
            for index in range(used.start, used.stop):
                sequence.blocks[number][index] = address_of(blocks[index], size, True)

    cdef void _place_scratch_pages(self, Sequence *sequence, int tokens) except *:
        cdef int index, pages = (tokens + PAGE - 1) // PAGE
        while len(self.scratch_pages) < self.pages_taken + pages:
            self.scratch_pages.append(<size_t>self.binder.allocate(self.plan.scratch_page_bytes))
        sequence.blocks = <uint8_t ***>self._pointers(1)
        sequence.blocks[0] = self._pointers(pages)
        for index in range(pages):
            sequence.blocks[0][index] = <uint8_t *><size_t>self.scratch_pages[self.pages_taken]
            self.pages_taken += 1

    cdef void _fill_inputs(self, inputs) except *:
        cdef Run run
        cdef int number, done
        for buffer, given in zip(self.input_buffers, inputs, strict=True):
            done = 0
            for number in range(2 * self.step.sequence_count):
                run = self.step.sequences[number // 2].runs[number % 2 ^ self.bidirectional]
                buffer[run.first_row:run.first_row + run.count] = given[done:done + run.count]
                done += run.count

    cdef uint8_t **_pointers(self, size_t count) except NULL:
        self.kept.append(bytearray(count * sizeof(void *)))
        return <uint8_t **>address_of(self.kept[-1])


cdef object _table(object values, int tokens, str name):
    table = np.ascontiguousarray(values, np.int32)
    if table.ndim != 2 or len(table) != tokens:
        raise ValueError(f"{name} needs a row for each of {tokens} tokens, not {table.shape}")
    return table
