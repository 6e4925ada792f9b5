"""Byte-pair encoding of one word: the inner loop of tokenizing new text."""

from libc.stdint cimport uint64_t
from libcpp.algorithm cimport pop_heap, push_heap, stable_sort
from libcpp.utility cimport pair
from libcpp.vector cimport vector

ctypedef pair[Py_ssize_t, Py_ssize_t] Span
# The queue is a heap, which gives its greatest first: by score, then by negated start.
ctypedef pair[double, Span] Candidate

# Python seeds its hashes at random, so no file can be written to make these collide.
cdef uint64_t _SEED = <uint64_t><Py_ssize_t>hash("merges")


cdef inline uint64_t _mixed(uint64_t state, Py_UCS4 character) noexcept:
    state = (state ^ <uint64_t>character) * 0x9E3779B97F4A7C15ULL
    return state ^ state >> 32


cdef inline uint64_t _hashed(uint64_t state, str text, Py_ssize_t start, Py_ssize_t end):
    cdef Py_ssize_t i
    for i in range(start, end):
        state = _mixed(state, text[i])
    return state


cdef inline Span _take_best(vector[Candidate] &ascending, vector[Candidate] &heap) noexcept:
    cdef vector[Candidate] *source = &ascending
    if ascending.empty() or (not heap.empty() and ascending.back() < heap.front()):
        pop_heap(heap.begin(), heap.end())
        source = &heap
    cdef Span best = source.back().second
    source.pop_back()
    return best


cdef class Merger:
    cdef dict ids
    cdef object scores
    # An open-addressed table, in which 0 is free. A merge is known by its hash alone, in a
    # fraction of a dictionary's memory: the low bits choose a slot, where the rank replaces them.
    cdef vector[uint64_t] ranks
    cdef uint64_t mask

    def __init__(self, dict ids not None, merges, scores):
        self.ids, self.scores = ids, scores
        if merges is None:
            return
        self.ranks.resize(1 << (3 * len(merges) // 2).bit_length())
        self.mask = self.ranks.size() - 1
        cdef uint64_t rank = 0, hashed, at
        for merge in merges:
            rank += 1
            hashed = _hashed(_SEED, merge, 0, len(merge))
            at = self.slot(hashed)
            if not self.ranks[at]:  # of two alike, the first counts
                self.ranks[at] = hashed & ~self.mask | rank

    cdef size_t slot(self, uint64_t wanted) noexcept:
        cdef size_t at = wanted & self.mask
        while self.ranks[at] and (self.ranks[at] ^ wanted) > self.mask:
            at = (at + 1) & self.mask
        return at

    cdef int offer(
        self,
        vector[Candidate] &queue,
        str word,
        Py_ssize_t start,
        Py_ssize_t middle,
        Py_ssize_t end,
    ) except -1:
        """Queue two neighbours, if a merge or a token joins them."""
        cdef uint64_t left
        cdef double score
        if self.ranks.empty():
            token = self.ids.get(word[start:end])
            if token is None:
                return 0
            score = -token if self.scores is None else self.scores[token]
        else:
            left = _mixed(_hashed(_SEED, word, start, middle), " ")
            score = -<double>(self.ranks[self.slot(_hashed(left, word, middle, end))] & self.mask)
            if not score:
                return 0
        queue.push_back(Candidate(score, Span(-start, end)))
        push_heap(queue.begin(), queue.end())
        return 0

    def parts(self, str word not None):
        # A merge all but always gives a token, and asking at each one is the slowest step.
        parts = self.merged(word, False)
        for part in parts:
            if len(part) > 1 and part not in self.ids:
                return self.merged(word, True)
        return parts

    cdef list merged(self, str word, bint wary):
        cdef Py_ssize_t size = len(word), start, middle, end
        # Where the part at each index ends, or 0 inside a part; and where the one before starts.
        cdef vector[Py_ssize_t] ends, previous
        # The first pairs are sorted, which is quicker than taking them all from a heap.
        cdef vector[Candidate] first, queue
        first.reserve(size)
        queue.reserve(size)
        ends.resize(size + 1)
        previous.resize(size + 1)
        for start in range(size):
            ends[start], previous[start + 1] = start + 1, start
            if start:
                self.offer(first, word, start - 1, start, start + 1)
        stable_sort(first.begin(), first.end())  # plain `sort` could overrun on a NaN score
        while not (first.empty() and queue.empty()):
            best = _take_best(first, queue)
            start, end = -best.first, best.second
            middle = ends[start]
            if not middle or ends[middle] != end:
                continue  # one of the two has been joined to something else since
            if wary and word[start:end] not in self.ids:
                continue
            ends[start], ends[middle], previous[end] = end, 0, start
            if start:
                self.offer(queue, word, previous[start], start, end)
            if end < size:
                self.offer(queue, word, start, end, ends[end])
        return [word[start:ends[start]] for start in range(size) if ends[start]]
