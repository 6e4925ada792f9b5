"""Finding the tokens that are matched whole, before text is cut into words."""

from cpython.unicode cimport PyUnicode_FromObject
from libcpp.vector cimport vector

import unicodedata

# Unicode's white space. Python's also has four separators, \x1c to \x1f.
cdef str _BLANKS = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(
    map(chr, range(0x2000, 0x200B))
)
_WORD_CATEGORIES = ("L", "M", "Nd", "Nl", "Pc")


cdef class AddedTokens:
    cdef readonly dict ids
    cdef dict lengths  # of the spellings that start with two given characters, longest first
    cdef object strips_left, strips_right, single_words
    cdef vector[bint] can_start  # by a character's low byte

    def __init__(self, vocabulary, spellings, single_words=()):
        self.strips_left, self.strips_right = vocabulary.strips_left, vocabulary.strips_right
        self.single_words = single_words
        self.ids = {spelling: token for token, spelling in spellings.items() if spelling}
        self.can_start.resize(256)
        lengths = {}
        for spelling in self.ids:
            lengths.setdefault(spelling[:2], {1}).add(len(spelling))
            self.can_start[ord(spelling[0]) % 256] = True
        self.lengths = {start: sorted(sizes, reverse=True) for start, sizes in lengths.items()}

    def split(self, any_text):
        cdef str text = PyUnicode_FromObject(any_text)  # Cython's str excludes subclasses
        cdef list parts = []
        cdef Py_ssize_t start, done = 0, position = 0
        while self.ids and (start := self.next_start(text, position)) < len(text):
            spelling = self.longest_at(text, start)
            if spelling is None:
                position = start + 1
                continue
            token, position = self.ids[spelling], start + len(spelling)
            if token in self.single_words and _within_word(text, start, position):
                continue
            before = text[done:start]
            if token in self.strips_left:
                before = before.rstrip(_BLANKS)
            if before:
                parts.append(before)
            parts.append(token)
            if token in self.strips_right:
                while position < len(text) and text[position] in _BLANKS:
                    position += 1
            done = position
        if done < len(text):
            parts.append(text[done:])
        return parts

    cdef Py_ssize_t next_start(self, str text, Py_ssize_t position) except -1:
        cdef Py_ssize_t end = len(text)
        while position < end and not self.can_start[ord(text[position]) % 256]:
            position += 1
        return position

    cdef str longest_at(self, str text, Py_ssize_t start):
        cdef Py_ssize_t length
        for length in self.lengths.get(text[start:start + 2], (1,)):
            if (spelling := text[start:start + length]) in self.ids:
                return spelling
        return None


def _within_word(text, start, end):
    neighbours = text[max(start - 1, 0):start] + text[end:end + 1]
    return any(unicodedata.category(each).startswith(_WORD_CATEGORIES) for each in neighbours)
