"""From a caller's segments to the step that kernels read. All that they trust is checked here."""

from libc.stdint cimport int32_t

from pyengine.native.kernels cimport ROPE_AXES, address_of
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
        self.token_limit = self.position_limit = MAX_POSITIONS
        for phase in plan.phases:
            for operation in phase.operations:
                if operation.kernel is Kernel.EMBED:
                    [by_position] = operation.sizes
                    entries = operation.weights[0].shape[0]
                    if by_position:
                        self.position_limit = min(self.position_limit, entries)
                    else:
                        self.token_limit = min(self.token_limit, entries)

    cdef void build(self, segments, inputs) except *:
        """Lay out the rows: all the wanted ones, then the rest."""
        self._count(segments)
        self.kept = []  # the memory that the step points into
        cdef Sequence *sequence = self.step.sequences
        cdef int position, wanted, unwanted
        cdef int wanted_row = 0, unwanted_row = self.step.wanted
        for segment in segments:
            position = segment.position
            wanted = segment.wanted
            unwanted = len(segment.tokens) - wanted
            sequence.runs[0] = Run(unwanted_row, unwanted, position, 0, position + unwanted)
            position += unwanted
            sequence.runs[1] = Run(wanted_row, wanted, position, 0, position + wanted)
            unwanted_row += unwanted
            wanted_row += wanted
            self._place_tokens(sequence, segment)
            if segment.key_ranges is not None:
                self._place_key_ranges(sequence, segment)
            if segment.rope_positions is not None:
                self._place_rope_positions(sequence, segment)
            self._place_given_rows(sequence, segment)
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
            count += len(segment.tokens)
            wanted += segment.wanted
        if count > self.plan.rows:
            raise ValueError(f"A step takes at most {self.plan.rows} tokens, not {count}")
        self.step.row_count = count
        self.step.wanted = wanted
        self.step.sequence_count = len(segments)

    cdef Row *_row(self, Sequence *sequence, int index) noexcept:
        """Of the token at `index` in the sequence's segment."""
        cdef int unwanted = sequence.runs[0].count
        if index < unwanted:
            return &self.step.rows[sequence.runs[0].first_row + index]
        return &self.step.rows[sequence.runs[1].first_row + index - unwanted]

    cdef void _place_tokens(self, Sequence *sequence, segment) except *:
        """As plain text: causal, with the position on every rope axis."""
        cdef Row *row
        cdef int index, axis
        for index, token in enumerate(segment.tokens):
            if not 0 <= token < self.token_limit:
                raise ValueError(f"Token id {token} is not between 0 and {self.token_limit - 1}")
            row = self._row(sequence, index)
            row.token = token
            row.position = sequence.runs[0].position + index
            row.first_key = 0
            row.end_key = row.position + 1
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

    cdef void _fill_inputs(self, inputs) except *:
        cdef Run run
        cdef int number, done
        for buffer, given in zip(self.input_buffers, inputs, strict=True):
            done = 0
            for number in range(2 * self.step.sequence_count):
                run = self.step.sequences[number // 2].runs[number % 2]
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
