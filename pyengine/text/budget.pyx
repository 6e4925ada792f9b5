"""The time and memory that rendering a template may take."""

cimport cython
from cpython.contextvars cimport get_value
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

import re
from contextvars import ContextVar
from functools import reduce
from string import Formatter
from time import thread_time

SECONDS = 2.0
SECONDS_A_MESSAGE = 0.02  # some real templates search the whole chat for each message
MAX_CHARACTERS = 2**24  # in the output, and in any value on the way to it

cdef long long _MAX_CHARACTERS = MAX_CHARACTERS
cdef long long _FOR_ANY_CHAT = 8 * MAX_CHARACTERS  # in all the values together
cdef int _MAX_INTEGER_BITS = 4096
cdef int _MAX_FORMAT = 4096
cdef int _ITEM = 16  # what a member of a list or dict counts for, in characters
cdef tuple _SETS = (set, type({}.keys()), type({}.values()), type({}.items()))

# Filters and methods whose result can be as large as their subject times an argument,
_GROWING = frozenset({
    "batch", "center", "expandtabs", "indent", "ljust", "rjust", "round", "slice", "to_bytes",
    "tojson", "translate", "urlize", "wordwrap", "zfill",
})  # fmt: skip
# and those that can take that many steps.
_SLOW = frozenset({"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"})
_WIDE_PERCENT = re.compile(r"%(\(.*\))?[-+ #.\d]*(\*|\d{4})", re.DOTALL)
_WIDE_SPECIFICATION = re.compile(r"\{|\d{4}")

cdef object _current = ContextVar("budget")


class Overrun(Exception):
    pass


cdef class Budget:
    cdef object messages, token
    cdef double seconds, earliest, deadline
    cdef long long made, for_this_chat

    def __init__(self, messages):
        self.messages = messages
        self.seconds = SECONDS + SECONDS_A_MESSAGE * len(messages)
        # CPU time decides, so that a busy machine does not count. The clock is cheaper to read.
        self.earliest = _monotonic() + self.seconds
        self.deadline = thread_time() + self.seconds

    def __enter__(self):
        self.token = _current.set(self)

    def __exit__(self, *exception):
        _current.reset(self.token)


cdef double _monotonic() noexcept:
    cdef timespec now
    clock_gettime(CLOCK_MONOTONIC, &now)
    return now.tv_sec + now.tv_nsec * 1e-9


cdef int spend(long long size) except -1:
    """Charge for `size` new characters, and look at the clock."""
    cdef Budget budget = get_value(_current)
    if budget is None:
        raise LookupError("no template is being rendered")
    if size > _MAX_CHARACTERS:
        check_size(size)
    budget.made += size
    if budget.made > _FOR_ANY_CHAT:
        if not budget.for_this_chat:
            budget.for_this_chat = 4 * len(budget.messages) * size_of(budget.messages)
        if budget.made > _FOR_ANY_CHAT + budget.for_this_chat:
            raise Overrun("it makes too much text")
    if _monotonic() > budget.earliest and thread_time() > budget.deadline:
        raise Overrun(f"it ran for more than {budget.seconds:.0f} seconds")
    return 0


def added(*terms):
    cdef long long size = 0
    for term in terms:
        if type(term) is not str:
            return reduce(_sum, terms)
        size += len(<str>term)
    spend(size)
    return "".join(terms)


def _sum(left, right):
    return built(left + right)


cpdef built(value):
    spend(len(<str>value) if type(value) is str else size_of(value))
    return value


def written(value):
    return built(value if isinstance(value, str) else str(value))  # markup stays markup


def timed(value):
    spend(0)
    return value


cpdef steps(items):
    # Python limits no recursion in compiled code, so a chain of these could overflow the stack.
    return items if type(items) is _Steps else _Steps(items)


@cython.trashcan(True)  # frees a long chain of filters without recursing
cdef class _Steps:
    cdef object items

    def __init__(self, items):
        self.items = iter(items)

    def __iter__(self):
        return self

    def __next__(self):
        item = next(self.items)
        spend(0)
        return item


def output(pieces):
    cdef list kept = []
    cdef long long size = 0
    for piece in pieces:
        size += len(piece)
        if size > _MAX_CHARACTERS:
            check_size(size)
        kept.append(piece)
    return "".join(kept)


cpdef check_size(size):
    if size > _MAX_CHARACTERS:
        raise Overrun(f"it makes a text of more than {MAX_CHARACTERS} characters")


cpdef size_of(value):
    if isinstance(value, str):
        return len(value)
    cdef long long size = 0
    cdef list pending = [value]
    while pending and size <= _MAX_CHARACTERS:
        value = pending.pop()
        if isinstance(value, (str, bytes)):
            size += len(value)
        elif isinstance(value, int):
            _check_bits(value.bit_length())
            size += value.bit_length() // 3
        elif isinstance(value, (list, tuple, dict)) or isinstance(value, _SETS):
            size += _ITEM * len(value)
            pending.extend(value)
            if isinstance(value, dict):
                pending.extend(value.values())
    return size


cdef _check_bits(bits):
    if bits > _MAX_INTEGER_BITS:
        raise Overrun("it makes a huge number")


cdef foresee(str name, subject, arguments):
    """Refuse a filter, method or operator that could overrun in one go, out of sight."""
    if arguments and (name in _GROWING or name in _SLOW):
        factors = [abs(item) if isinstance(item, int) else size_of(item) for item in arguments]
        work = max(size_of(subject), 1) * max(factors)
        check_size(work // 64 if name in _SLOW else work)
    elif name == "replace":
        old = arguments[0] if arguments and isinstance(arguments[0], str) else ""
        check_size(str(subject).count(old) * size_of(list(arguments)))
    elif name == "join":
        check_size(len(subject) * size_of(list(arguments)))
    elif name == "sum":
        check_size(len(subject) * size_of(subject) // 64)
    elif name in ("format", "{}") or (name == "%" and isinstance(subject, (str, bytes))):
        layout = str(subject)
        if len(layout) > _MAX_FORMAT or _may_be_wide(layout, name == "{}"):
            raise Overrun("it formats a huge field")
        check_size((layout.count("%") + layout.count("{")) * size_of(list(arguments)))
    elif name == "*":
        for items, times in (subject, *arguments), (*arguments, subject):
            if isinstance(times, int) and not isinstance(items, int):
                check_size(size_of(items) * times)
    elif name == "**" and isinstance(subject, int) and isinstance(arguments[0], int):
        _check_bits(subject.bit_length() * arguments[0])


cdef bint _may_be_wide(layout, bint braces) except -1:
    if not braces:
        return bool(_WIDE_PERCENT.search(layout.replace("%%", "")))
    cdef long long unseen = 0
    for _, field, specification, _ in Formatter().parse(layout):
        if specification and _WIDE_SPECIFICATION.search(specification):
            return True
        if field and "." in field:  # `size_of` cannot see an attribute, as of a namespace
            unseen += _MAX_CHARACTERS
    return unseen > _FOR_ANY_CHAT
