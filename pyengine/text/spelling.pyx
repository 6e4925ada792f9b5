"""The bytes that tokens spell: the inner loop of detokenizing."""

from cpython.number cimport PyNumber_Index
from libcpp.string cimport string
from libcpp.vector cimport vector

from pyengine.text.splitting import LETTER_TO_BYTE, SPACE
from pyengine.text.vocabulary import SILENT, Kind

cdef unsigned char _BYTE = Kind.BYTE, _USER_DEFINED = Kind.USER_DEFINED
cdef bytes _IS_SILENT = bytes([kind in SILENT for kind in range(256)])
cdef vector[unsigned char] _BYTES = [
    LETTER_TO_BYTE.get(letter, letter) for letter in range(max(LETTER_TO_BYTE) + 1)
]


cdef bint _append_letters(string &data, str spelling) except -1:
    """Append a byte-level token's bytes, unless it has a letter that stands for none."""
    cdef size_t before = data.size(), letter
    for character in spelling:
        letter = ord(character)
        if letter >= _BYTES.size():
            data.resize(before)
            return False
        data.push_back(_BYTES[letter])
    return True


cdef class Speller:
    cdef list tokens
    cdef bytes kinds
    cdef bint byte_level

    def __init__(self, list tokens not None, bytes kinds not None, bint byte_level):
        self.tokens, self.kinds, self.byte_level = tokens, kinds, byte_level

    cpdef Py_ssize_t checked(self, token) except -1:
        index, size = PyNumber_Index(token), len(self.tokens)
        if not 0 <= index < size:
            raise ValueError(f"token id {token} is outside the vocabulary (0 to {size - 1})")
        return index

    def joined(self, ids, bint special):
        cdef string data
        cdef Py_ssize_t token
        cdef unsigned char kind
        cdef str spelling
        for each in ids:
            token = self.checked(each)
            spelling, kind = self.tokens[token], self.kinds[token]
            if kind == _BYTE:
                data.push_back(<unsigned char>int(spelling[3:-1], 16))
            elif _IS_SILENT[kind]:
                if special:
                    data.append(<string>spelling.encode())
            elif not self.byte_level:
                data.append(<string>spelling.replace(SPACE, " ").encode())
            # Some files call an added token normal, though it is spelled as plain text.
            elif kind == _USER_DEFINED or not _append_letters(data, spelling):
                data.append(<string>spelling.encode())
        return data
