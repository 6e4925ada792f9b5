"""Jinja as transformers sets it up, but bounded in time and size: a template is untrusted code."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from functools import wraps
from types import GeneratorType
from typing import Any, NoReturn

from jinja2 import Template, nodes, utils
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pyengine.text.budget import (
    MAX_INTEGER_BITS,
    Overrun,
    check_size,
    check_time,
    count_written,
    size_of,
)

MAX_SOURCE = 2**17

_PADDING = {"center", "expandtabs", "indent", "ljust", "rjust", "tojson", "zfill"}
_QUADRATIC = {"lstrip", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "strip", "trim"}
# A field whose width has four digits, or is itself an argument.
_WIDE_FIELD = re.compile(
    r"%(\(\w*\))?[-+ #.\d]{0,9}(\*|\d{4})|(?<!\{)\{\w*(!\w)?:[^}]{0,9}(\{|\d{4})"
)


class Refusal(TemplateError):
    """The template called `raise_exception`: it does not accept the conversation."""


def compile_template(source: str) -> Template:
    """A template that renders only within `Budget.charged`."""
    if len(source) > MAX_SOURCE:
        raise Overrun(f"it is longer than {MAX_SOURCE} characters")
    sandbox = _Sandbox()
    return sandbox.from_string(_Checks().visit(sandbox.parse(source)).set_environment(sandbox))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"+", "-", "*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _Generation],
            optimized=False,
            finalize=count_written,
        )
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _guarded(name, function) for name, function in filters.items()}
        tests: dict[str, Any] = self.tests
        self.tests = {name: _guarded(name, function) for name, function in tests.items()}
        self.filters.update(checked=_checked, each_checked=_each_checked)

    def concat(self, pieces: Iterable[str]) -> str:
        kept = []
        size = 0
        for piece in pieces:
            size += len(piece)
            check_size(size)
            kept.append(piece)
        return "".join(kept)

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        check_time()
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(text := getattr(method, "__self__", None), str):
            arguments = tuple(map(_drawn, arguments))
            _check_growth(method.__name__, text, [*arguments, *options.values()])
        return _checked(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        _check_growth(operator, left, [right])
        return _checked(super().call_binop(context, operator, left, right))

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is _Namespace:  # the general test is most of the time of a long Gemma 4 chat
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the attribute {attribute!r} of a {type(obj).__name__}")


class _Checks(NodeTransformer):
    """Sends through a check what the sandbox has no hook for: loops, `~`, literals and searches."""

    def generic_visit(self, node: nodes.Node, *arguments: Any, **options: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = nodes.Filter(node.iter, "each_checked", [], [], None, None)
        is_literal = isinstance(node, nodes.List | nodes.Dict | nodes.Tuple)
        is_read = getattr(node, "ctx", "load") == "load"  # unlike the `a, b` of `for a, b in`
        if (is_literal and is_read) or isinstance(node, nodes.Concat | nodes.Compare):
            return nodes.Filter(node, "checked", [], [], None, None, lineno=node.lineno)
        return node


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        check_time()
        arguments = tuple(map(_drawn, arguments))
        given = [*arguments, *options.values()]
        if isinstance(given[0], nodes.EvalContext):  # Jinja passes this to some filters first
            del given[0]
        _check_growth(name, given[0], given[1:])
        return _checked(function(*arguments, **options))

    return guarded


def _drawn(value: Any) -> Any:
    """A lazy filter's items as a list, whose size can be known."""
    return _checked(list(value)) if isinstance(value, GeneratorType) else value


def _check_growth(name: str, subject: Any, arguments: list[Any]) -> None:
    """Refuses a filter, method or operator that could overrun in one step, out of sight."""
    numbers = [abs(each) for each in [subject, *arguments] if isinstance(each, int)]
    if name == "*" and len(numbers) == 1:
        check_size(numbers[0] * size_of(arguments[0] if isinstance(subject, int) else subject))
    elif name == "**" and len(numbers) == 2:
        if numbers[0].bit_length() * numbers[1] > MAX_INTEGER_BITS:
            raise Overrun("it makes a huge number")
    elif name in _PADDING:
        check_size(max(numbers, default=0) * size_of(subject) // 8 + sum(numbers))
    elif name in _QUADRATIC:
        check_size(size_of(subject) * size_of(arguments) / 1024)
    elif name == "join" and arguments:
        check_size(size_of(subject) * size_of(arguments[0]) / 256)
    elif name == "replace" and arguments:
        check_size(str(subject).count(str(arguments[0])) * size_of(arguments[1:]))
    elif name in ("%", "format") and _WIDE_FIELD.search(str(subject).replace("%%", "")):
        raise Overrun("it formats a huge field")


def _checked(value: Any) -> Any:
    check_time()
    check_size(size_of(value))
    return value


def _each_checked(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        check_time()
        yield item


class _Namespace(utils.Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # `size_of` cannot see its contents, so they are never printed


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(str(message))


def _strftime_now(layout: str) -> str:
    check_size(len(layout) * 1024)  # a field may state its width
    return datetime.now().strftime(layout)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)
