"""The attention phase: threads share tiles of queries or, when those are few, their spans."""

from libc.stdint cimport uint8_t
from libc.string cimport memset

from pyengine.native.kernels cimport QUERY_ROWS, SPAN, Attention, CacheFormat, Kernels
from pyengine.native.phase cimport Binder, Phase, Run, Sequence, Step, Task, locate
from pyengine.native.team cimport Worker, claim, wait_for_team

cdef enum:
    TILES_PER_WORKER = 8  # with fewer, whole tiles cannot be shared evenly

# Queries of one run that share a key head: (token, head) pairs from the `first`.
cdef struct Tile:
    Attention attention
    const Run *run
    int head, first, first_span, spans

cdef struct Extent:
    int tiles, rows, spans  # the number of tiles, and the most that any has of the others


cdef class AttentionPhase(Phase):
    cdef Task task
    cdef const Kernels *kernels
    cdef const CacheFormat *cache
    cdef int heads, group, head_size, window, stride
    cdef size_t head_bytes

    def __init__(self, Binder binder, operations):
        [operation] = operations
        binder.describe(&self.task, operation)
        self.task.state_offset = binder.plan.state_offsets[operation.inputs[1].operation]
        self.kernels = binder.target.kernels
        self.cache = binder.target.cache_format(binder.plan.kv_type)
        self.heads, self.head_size, self.window = operation.sizes
        self.group = operation.width // (self.heads * self.head_size)
        self.head_bytes = self.cache.head_bytes(self.head_size)
        self.stride = self.kernels.summary_floats(self.head_size)
        self.scratch_bytes = 2 * QUERY_ROWS * self.stride * sizeof(float)

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        cdef Extent extent = self._measure(step)
        cdef size_t span_floats = extent.rows * self.stride
        cdef size_t tile_floats = extent.spans * span_floats
        cdef bint by_spans = (
            worker.size > 1 and extent.spans > 1 and extent.tiles < TILES_PER_WORKER * worker.size
            and extent.tiles * tile_floats <= step.summary_floats)
        cdef float *summaries = <float *>worker.scratch + QUERY_ROWS * self.stride
        cdef Tile tile
        cdef int number, span
        if by_spans:
            while (number := claim(worker, extent.tiles * extent.spans)) >= 0:
                self._find(&tile, step, worker, number // extent.spans)
                span = number % extent.spans
                if span < tile.spans:
                    self.cache.summarize(&tile.attention, tile.first_span + span,
                                         step.summaries + number * span_floats)
            if not wait_for_team(worker):
                return
        while (number := claim(worker, extent.tiles)) >= 0:
            self._find(&tile, step, worker, number)
            self._clear(&tile, worker)
            for span in range(tile.spans):
                if by_spans:
                    summaries = step.summaries + number * tile_floats + span * span_floats
                else:
                    self.cache.summarize(&tile.attention, tile.first_span + span, summaries)
                self._merge(&tile, worker, summaries)
            self._finish(&tile, step, worker)

    cdef inline const Run *_run(self, const Step *step, int number) noexcept nogil:
        return &step.sequences[number // 2].runs[number % 2]

    cdef inline int _tiles_per_head(self, const Step *step, int number) noexcept nogil:
        if number % 2 == 0 and not self.task.every_row:
            return 0
        return (self._run(step, number).count * self.group + QUERY_ROWS - 1) // QUERY_ROWS

    cdef inline int _first_span(self, int position) noexcept nogil:
        return max(position + 1 - self.window, 0) // SPAN if self.window else 0

    cdef Extent _measure(self, const Step *step) noexcept nogil:
        cdef Extent extent = Extent(0, 0, 0)
        cdef const Run *run
        cdef int number, tiles, last_span
        for number in range(2 * step.sequence_count):
            if tiles := self._tiles_per_head(step, number):
                run = self._run(step, number)
                last_span = (run.position + run.count - 1) // SPAN
                extent.tiles += tiles * self.heads
                extent.rows = max(extent.rows, min(run.count * self.group, <int>QUERY_ROWS))
                extent.spans = max(extent.spans, last_span + 1 - self._first_span(run.position))
        return extent

    cdef void _find(self, Tile *tile, const Step *step, Worker *worker, int index) noexcept nogil:
        cdef int row, number = 0
        while index >= self._tiles_per_head(step, number) * self.heads:
            index -= self._tiles_per_head(step, number) * self.heads
            number += 1
        cdef const Sequence *sequence = &step.sequences[number // 2]
        cdef Attention *attention = &tile.attention
        tile.run = self._run(step, number)
        tile.head = index // self._tiles_per_head(step, number)
        tile.first = index % self._tiles_per_head(step, number) * QUERY_ROWS
        attention.rows = min(tile.run.count * self.group - tile.first, <int>QUERY_ROWS)
        attention.pages = <uint8_t **>sequence.pages[self.window > 0]
        attention.offset = self.task.state_offset + tile.head * self.head_bytes
        attention.head_size, attention.window = self.head_size, self.window
        attention.scale, attention.cap = self.task.call.factors[0], self.task.call.factors[1]
        for row in range(attention.rows):
            attention.positions[row] = tile.run.position + (tile.first + row) // self.group
            attention.queries[row] = self._head(tile, step, worker, row, False)
        tile.first_span = self._first_span(attention.positions[0])
        tile.spans = attention.positions[attention.rows - 1] // SPAN + 1 - tile.first_span

    cdef inline float *_head(self, const Tile *tile, const Step *step, Worker *worker, int row,
                             bint of_output) noexcept nogil:
        cdef int token = tile.run.first_row + (tile.first + row) // self.group
        cdef int head = tile.head * self.group + (tile.first + row) % self.group
        cdef float *heads = locate(
            &self.task.out if of_output else &self.task.inputs[0], step, worker, token)
        return heads + head * self.head_size

    cdef inline void _clear(self, const Tile *tile, Worker *worker) noexcept nogil:
        memset(worker.scratch, 0, tile.attention.rows * self.stride * sizeof(float))

    cdef inline void _merge(self, const Tile *tile, Worker *worker,
                            const float *summaries) noexcept nogil:
        cdef int row
        for row in range(tile.attention.rows):
            self.kernels.merge_summary(<float *>worker.scratch + row * self.stride,
                                       summaries + row * self.stride, self.head_size)

    cdef inline void _finish(self, const Tile *tile, const Step *step,
                             Worker *worker) noexcept nogil:
        cdef int row
        for row in range(tile.attention.rows):
            self.kernels.finish_summary(self._head(tile, step, worker, row, True),
                                        <float *>worker.scratch + row * self.stride, self.head_size)
