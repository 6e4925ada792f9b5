"""Byte-pair encoding of one word: the inner loop of tokenizing new text."""

cimport cython
from libc.stdint cimport uint32_t
from libcpp.queue cimport priority_queue
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from itertools import islice

ctypedef pair[Py_ssize_t, Py_ssize_t] Span
# The queue gives its greatest first: by score, then by negated start.
ctypedef pair[double, Span] Candidate


@cython.final
cdef class Index:
    # An open-addressed table, in a fraction of a dictionary's memory. The low bits of a string's
    # hash choose a slot, where 1 + its position replaces them; 0 is a free slot. The high bits
    # rule out nearly all other strings, and the string itself decides.
    cdef vector[uint32_t] slots
    cdef uint32_t mask
    cdef object strings

    def __cinit__(self, strings, bytes wanted=None, *, bint keep_first=False):
        cdef size_t position = 0, size = len(strings), at
        self.strings = strings
        self.slots.resize(1 << (3 * size // 2).bit_length())
        self.mask = self.slots.size() - 1
        for string in islice(strings, size):
            position += 1
            if wanted is None or wanted[position - 1]:
                at = self.slot(string)
                if not (keep_first and self.slots[at]):
                    self.slots[at] = <uint32_t>hash(string) & ~self.mask | position

    def __contains__(self, string):
        return self.find(string) >= 0

    def get(self, string):
        position = self.find(string)
        return None if position < 0 else position

    def discard(self, string):
        # The slot stays taken, so that those after it are still found.
        cdef size_t at = self.slot(string)
        if self.slots[at]:
            self.slots[at] = ~self.mask

    cdef Py_ssize_t find(self, string) except -2:
        return <Py_ssize_t>(self.slots[self.slot(string)] & self.mask) - 1

    cdef Py_ssize_t slot(self, string) except -1:
        """Where `string` is, or else the free slot where it would go."""
        cdef uint32_t hashed = <uint32_t>hash(string), entry
        cdef size_t at = hashed & self.mask
        while entry := self.slots[at]:
            if (entry ^ hashed) <= self.mask and entry & self.mask:
                if self.strings[(entry & self.mask) - 1] == string:
                    break
            at = (at + 1) & self.mask
        return at


@cython.final
cdef class Merger:
    cdef Index ids, ranks
    cdef object scores, add_unknown
    cdef list byte_tokens

    def __cinit__(self, Index ids not None, merges, scores, list byte_tokens, add_unknown):
        self.ids = ids
        self.scores = scores
        self.ranks = None if merges is None else Index(merges, keep_first=True)
        self.byte_tokens = byte_tokens
        self.add_unknown = add_unknown

    def tokens(self, str word not None):
        cdef vector[Py_ssize_t] ends = self.merged(word)
        cdef list tokens = []
        cdef Py_ssize_t start = 0, token
        while ends[start]:
            part = word[start:ends[start]]
            token = self.ids.find(part)
            if token >= 0:
                tokens.append(token)
            else:
                self.add_missing(tokens, part)
            start = ends[start]
        return tokens

    cpdef add_missing(self, list tokens, str part):
        cdef unsigned char byte
        cdef Py_ssize_t before = len(tokens)
        for byte in part.encode():
            if self.byte_tokens[byte] is None:
                del tokens[before:]
                return self.add_unknown(tokens, part)
            tokens.append(self.byte_tokens[byte])

    cdef int offer(
        self,
        priority_queue[Candidate] &queue,
        str word,
        Py_ssize_t start,
        Py_ssize_t middle,
        Py_ssize_t end,
    ) except -1:
        """Queue two neighbours, if they make a token and the merges, if any, list them."""
        cdef Py_ssize_t found = self.ids.find(word[start:end])
        if found >= 0 and self.ranks is not None:
            found = self.ranks.find(f"{word[start:middle]} {word[middle:end]}")
        if found < 0:
            return 0
        cdef double score = -found
        if self.ranks is None and self.scores is not None:
            score = self.scores[found]
        queue.push(Candidate(score, Span(-start, end)))
        return 0

    cdef vector[Py_ssize_t] merged(self, str word) except *:
        """Where the part that starts at each index ends, or 0 inside a part."""
        cdef Py_ssize_t size = len(word), start, middle, end
        cdef vector[Py_ssize_t] ends = vector[Py_ssize_t](size + 1)
        cdef vector[Py_ssize_t] previous = ends  # where the part before each one starts
        cdef priority_queue[Candidate] queue
        for start in range(size):
            ends[start] = start + 1
            previous[start + 1] = start
            if start:
                self.offer(queue, word, start - 1, start, start + 1)
        while not queue.empty():
            start = -queue.top().second.first
            end = queue.top().second.second
            queue.pop()
            middle = ends[start]
            if not middle or ends[middle] != end:
                continue  # one of the two has been joined to something else since
            ends[start] = end
            ends[middle] = 0
            previous[end] = start
            if start:
                self.offer(queue, word, previous[start], start, end)
            if end < size:
                self.offer(queue, word, start, end, ends[end])
        return ends
