"""The bytes that tokens spell: the inner loop of detokenizing."""

from cpython.object cimport PyObject
from libcpp.string cimport string
from libcpp.vector cimport vector

from pyengine.text.splitting import LETTER_TO_BYTE, SPACE
from pyengine.text.vocabulary import SILENT, Kind

cdef extern from "Python.h":
    Py_ssize_t PyNumber_AsSsize_t(object, PyObject *overflow_error) except? -1

cdef unsigned char _BYTE = Kind.BYTE, _USER_DEFINED = Kind.USER_DEFINED
cdef bytes _IS_SILENT = bytes([kind in SILENT for kind in range(256)])
cdef vector[unsigned char] _BYTES = [
    LETTER_TO_BYTE.get(letter, letter) for letter in range(max(LETTER_TO_BYTE) + 1)
]


cdef string _from_letters(str spelling) except *:
    cdef string data
    cdef size_t letter
    for character in spelling:
        letter = ord(character)
        if letter >= _BYTES.size():  # an added token that its file calls normal
            return spelling.encode()
        data.push_back(_BYTES[letter])
    return data


cdef object _outside(token, Py_ssize_t size):
    return ValueError(f"token id {token} is outside the vocabulary (0 to {size - 1})")


cdef class Speller:
    cdef object tokens
    cdef dict respelled
    cdef bytes kinds
    cdef bint byte_level
    # The tokens joined so far lie end to end, so that a long text stays within the CPU's cache.
    cdef string table
    cdef vector[size_t] ends  # of each entry
    cdef vector[unsigned int] entries  # by token; 0 for none

    def __init__(self, vocabulary, dict respelled not None):
        self.tokens, self.kinds, self.respelled = vocabulary.tokens, vocabulary.kinds, respelled
        self.byte_level = vocabulary.splitting.byte_level
        self.ends.push_back(0)

    cpdef Py_ssize_t checked(self, token) except -1:
        cdef Py_ssize_t index = PyNumber_AsSsize_t(token, NULL), size = len(self.kinds)
        if not 0 <= index < size:
            raise _outside(token, size)
        return index

    cpdef string spelled(self, token) except *:
        cdef Py_ssize_t index = self.checked(token)
        cdef str spelling = self.respelled.get(index, self.tokens[index])
        cdef unsigned char kind = self.kinds[index]
        if kind == _BYTE:
            return bytes.fromhex(spelling[3:-1])
        if _IS_SILENT[kind] or (self.byte_level and kind == _USER_DEFINED):
            return spelling.encode()
        if self.byte_level:
            return _from_letters(spelling)
        return spelling.replace(SPACE, " ").encode()

    def joined(self, ids, bint special, Py_ssize_t padded_to=0):
        cdef string data
        cdef Py_ssize_t token, size = len(self.kinds)
        cdef size_t entry, start
        self.entries.resize(size)
        for each in ids:
            token = PyNumber_AsSsize_t(each, NULL)
            if size <= token < padded_to:
                continue
            if not 0 <= token < size:
                raise _outside(each, size)
            if _IS_SILENT[self.kinds[token]] and not special:
                continue
            if not self.entries[token]:
                self.table.append(self.spelled(token))
                self.ends.push_back(self.table.size())
                self.entries[token] = self.ends.size() - 1
            entry = self.entries[token]
            start = self.ends[entry - 1]
            data.append(self.table, start, self.ends[entry] - start)
        return data
