"""The attention phase: threads share tiles of queries or, when those are few, their spans."""

from libc.string cimport memset

from pyengine.native.kernels cimport MAX_QUERIES, SPAN, Attention, CacheFormat, Kernels
from pyengine.native.phase cimport Binder, Phase, Row, Run, Sequence, Step, Task, locate
from pyengine.native.team cimport Worker, claim, wait_for_team

cdef enum:
    TILES_PER_WORKER = 8  # with fewer, whole tiles cannot be shared evenly
    WIDEST_WINDOW = 1 << 30  # it hides nothing, and a position plus it still fits an int

# Queries of one run that share a key head: (token, head) pairs from the `first`.
cdef struct Tile:
    Attention attention
    const Run *run
    int head, first, first_span, spans

cdef struct Extent:
    int tiles, queries, spans  # the number of tiles, and the most that any has of the others


cdef class AttentionPhase(Phase):
    cdef Task task
    cdef const Kernels *kernels
    cdef const CacheFormat *cache
    cdef int heads, group, head_size, window, stride
    cdef size_t head_bytes

    def __init__(self, Binder binder, operations):
        [operation] = operations
        binder.describe(&self.task, operation)
        written = operation.inputs[1].operation
        self.task.state_kind, self.task.state_offset = binder.plan.state_places[written]
        self.kernels = binder.target.kernels
        self.cache = binder.target.cache_format(binder.plan.kv_type)
        self.heads, self.head_size, window, _ = operation.sizes
        self.window = min(window or WIDEST_WINDOW, WIDEST_WINDOW)
        self.group = operation.width // (self.heads * self.head_size)
        self.head_bytes = self.cache.head_bytes(self.head_size)
        self.stride = self.kernels.summary_floats(self.head_size)
        self.scratch_bytes = 2 * MAX_QUERIES * self.stride * sizeof(float)

    cdef void run(self, const Step *step, Worker *worker) noexcept nogil:
        cdef Extent extent = self._measure(step)
        cdef size_t span_floats = extent.queries * self.stride
        cdef size_t tile_floats = extent.spans * span_floats
        cdef bint by_spans = (
            worker.size > 1 and extent.spans > 1 and extent.tiles < TILES_PER_WORKER * worker.size
            and extent.tiles * tile_floats <= step.summary_floats)
        cdef float *summaries = <float *>worker.scratch + MAX_QUERIES * self.stride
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
        return (self._run(step, number).count * self.group + MAX_QUERIES - 1) // MAX_QUERIES

    cdef inline int _first_key(self, int first_key, int position) noexcept nogil:
        return max(first_key, position + 1 - self.window)

    cdef inline int _end_key(self, int end_key, int position) noexcept nogil:
        return min(end_key, position + self.window)

    cdef Extent _measure(self, const Step *step) noexcept nogil:
        cdef Extent extent = Extent(0, 0, 0)
        cdef const Run *run
        cdef int number, tiles, first_key, end_key
        for number in range(2 * step.sequence_count):
            if tiles := self._tiles_per_head(step, number):
                run = self._run(step, number)
                first_key = self._first_key(run.first_key, run.position)
                end_key = self._end_key(run.end_key, run.position + run.count - 1)
                extent.tiles += tiles * self.heads
                extent.queries = max(extent.queries, min(run.count * self.group, <int>MAX_QUERIES))
                extent.spans = max(extent.spans, (end_key - 1) // SPAN + 1 - first_key // SPAN)
        return extent

    cdef void _find(self, Tile *tile, const Step *step, Worker *worker, int index) noexcept nogil:
        cdef int number = 0
        while index >= self._tiles_per_head(step, number) * self.heads:
            index -= self._tiles_per_head(step, number) * self.heads
            number += 1
        cdef const Sequence *sequence = &step.sequences[number // 2]
        cdef Attention *attention = &tile.attention
        tile.run = self._run(step, number)
        tile.head = index // self._tiles_per_head(step, number)
        tile.first = index % self._tiles_per_head(step, number) * MAX_QUERIES
        attention.query_count = min(tile.run.count * self.group - tile.first, <int>MAX_QUERIES)
        attention.pages = sequence.blocks[self.task.state_kind]
        attention.offset = self.task.state_offset + tile.head * self.head_bytes
        attention.head_size = self.head_size
        attention.scale = self.task.call.factors[0]
        attention.cap = self.task.call.factors[1]
        self._list_queries(tile, step, worker)

    cdef void _list_queries(self, Tile *tile, const Step *step, Worker *worker) noexcept nogil:
        cdef Attention *attention = &tile.attention
        cdef const Row *row
        cdef int query, first_key = WIDEST_WINDOW
        attention.last_key = 0
        for query in range(attention.query_count):
            row = &step.rows[self._row(tile, query)]
            attention.queries[query] = self._head(tile, step, worker, query, False)
            attention.first_keys[query] = self._first_key(row.first_key, row.position)
            attention.end_keys[query] = self._end_key(row.end_key, row.position)
            first_key = min(first_key, attention.first_keys[query])
            attention.last_key = max(attention.last_key, attention.end_keys[query] - 1)
        tile.first_span = first_key // SPAN
        tile.spans = attention.last_key // SPAN + 1 - tile.first_span

    cdef inline int _row(self, const Tile *tile, int query) noexcept nogil:
        return tile.run.first_row + (tile.first + query) // self.group

    cdef inline float *_head(self, const Tile *tile, const Step *step, Worker *worker, int query,
                             bint of_output) noexcept nogil:
        cdef int row = self._row(tile, query)
        cdef int head = tile.head * self.group + (tile.first + query) % self.group
        cdef float *heads = locate(
            &self.task.out if of_output else &self.task.inputs[0], step, worker, row)
        return heads + head * self.head_size

    cdef inline void _clear(self, const Tile *tile, Worker *worker) noexcept nogil:
        memset(worker.scratch, 0, tile.attention.query_count * self.stride * sizeof(float))

    cdef inline void _merge(self, const Tile *tile, Worker *worker,
                            const float *summaries) noexcept nogil:
        cdef int query
        for query in range(tile.attention.query_count):
            self.kernels.merge_summary(<float *>worker.scratch + query * self.stride,
                                       summaries + query * self.stride, self.head_size)

    cdef inline void _finish(self, const Tile *tile, const Step *step,
                             Worker *worker) noexcept nogil:
        cdef int query
        for query in range(tile.attention.query_count):
            self.kernels.finish_summary(self._head(tile, step, worker, query, True),
                                        <float *>worker.scratch + query * self.stride,
                                        self.head_size)
