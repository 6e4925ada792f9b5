"""What a running template calls for each attribute, item, function and filter."""

from cpython.iterator cimport PyIter_Check

from pyengine.text.budget cimport built, foresee, spend, steps

import re
from types import FunctionType

from jinja2 import utils
from jinja2.runtime import LoopContext, Macro

cdef frozenset _DICT_ATTRIBUTES = frozenset(dir(dict))
cdef dict _HARMLESS = {
    LoopContext: {"first", "last", "index", "index0", "length", "previtem", "nextitem"},
    dict: {"get", "items", "keys", "values"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip", "replace"},
}
cdef object _REACHING_FIELD = re.compile(r"\{[^{}]*[.[]")  # for an attribute or item, in `format`
# What some filters come to when they are given a plain string and nothing else.
cdef dict _TEXT_FILTERS = {"lower": str.lower, "string": str, "trim": str.strip}


cdef class _Variables:
    cdef dict values

    def __init__(self, /, *arguments, **options):
        self.values = dict(*arguments, **options)

    def __getattribute__(self, name):
        if name == "__class__":
            return type(self)
        if name in self.values:
            return self.values[name]
        raise AttributeError(name)

    def __setitem__(self, name, value):
        self.values[name] = value

    def __repr__(self):
        return "<Namespace>"  # its contents may be shared without bound


class Namespace(_Variables, utils.Namespace):
    pass


cdef class Guards:
    def getattr(self, subject, name):
        kind = type(subject)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return self.entry(subject, subject, name)
        if kind is Namespace and not name.startswith("_"):
            return self.entry(subject, (<_Variables>subject).values, name)
        if name in _HARMLESS.get(kind, ()):
            return getattr(subject, name)
        if kind is str and name == "format":
            spend(0)
            if not _REACHING_FIELD.search(subject):
                return subject.format
        return super(Guards, self).getattr(subject, name)

    def getitem(self, subject, key):
        if type(subject) is dict and type(key) is str and key not in _DICT_ATTRIBUTES:
            return self.entry(subject, subject, key)
        item = super(Guards, self).getitem(subject, key)
        # What a namespace or the like holds is no part of its size, yet filters can copy it.
        return item if isinstance(subject, (str, list, tuple, dict)) else built(item)

    cdef entry(self, subject, dict entries, name):
        return entries[name] if name in entries else self.undefined(obj=subject, name=name)

    def call(self, context, function, /, *arguments, _loop_vars=None, _block_vars=None, **options):
        spend(0)
        # Of all that a template can reach, only a macro wants anything of the context.
        if type(function) is Macro:
            if not (options or context.eval_ctx.autoescape) and _takes_just(function, arguments):
                return built(function._func(*arguments))
            arguments = (context.eval_ctx, *arguments)
        elif not isinstance(function, type):
            arguments = _foreseen(function, arguments, options)
        return built(function(*arguments, **options))

    def call_binop(self, context, operator, left, right):
        foresee(operator, left, [right])
        return built(self.binop_table[operator](left, right))


cdef class GuardedFilter:
    cdef str name
    cdef object function, for_text
    cdef Py_ssize_t first
    cdef dict __dict__

    def __init__(self, str name, function):
        self.name, self.function, self.for_text = name, function, _TEXT_FILTERS.get(name)
        if hasattr(function, "jinja_pass_arg"):  # Jinja passes these its context first
            self.first, self.jinja_pass_arg = 1, function.jinja_pass_arg

    def __call__(self, *arguments, **options):
        spend(0)  # fails while compiling, so Jinja runs no filter outside a budget
        if self.for_text and len(arguments) == 1 and type(arguments[0]) is str and not options:
            return built(self.for_text(arguments[0]))
        if self.name in ("join", "sum"):
            arguments = _listed(arguments)
        others = arguments[self.first + 1:]
        if options:  # "old" comes before "new"
            others += tuple([options[key] for key in sorted(options, reverse=True)])
        foresee(self.name, arguments[self.first], others)
        result = self.function(*arguments, **options)
        return steps(result) if PyIter_Check(result) else built(result)


cdef bint _takes_just(macro, tuple arguments) except -1:
    """Whether Jinja, whose matching of arguments is slow, would pass these on as they are."""
    extras = macro.caller or macro.catch_kwargs or macro.catch_varargs
    return len(arguments) == len(macro.arguments) and not extras


cdef tuple _foreseen(method, tuple arguments, dict options):
    """The arguments for a call, once it is known not to overrun."""
    if type(method) is FunctionType:  # the sandbox wraps str.format
        method = getattr(method, "__wrapped__", method)
    subject = getattr(method, "__self__", None)
    if isinstance(subject, (str, bytes, int)):
        arguments = _listed(arguments)
        if method.__name__ == "join" and arguments:
            foresee("join", arguments[0], [subject])
        else:
            name = "{}" if method.__name__ in ("format", "format_map") else method.__name__
            foresee(name, subject, [*arguments, *options.values()])
    return arguments


cdef tuple _listed(tuple values):
    return tuple([built(list(value)) if PyIter_Check(value) else value for value in values])
