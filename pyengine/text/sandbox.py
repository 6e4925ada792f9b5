"""Jinja as transformers sets it up, with bounds on time and size: a template is untrusted code."""

import json
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes, pass_context
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

MAX_SECONDS = 2.0  # of the rendering thread's CPU time, so that a busy machine does not count
MAX_CHARACTERS = 2**24
MAX_SOURCE = 2**18
_MAX_INTEGER_BITS = 4096
_ITEM = 16  # what a member of a list or dict counts for, in characters

# Filters and methods whose result can be as large as their subject times an argument.
_MULTIPLYING = frozenset({
    "batch", "center", "expandtabs", "indent", "join", "ljust", "replace", "rjust", "round",
    "slice", "to_bytes", "tojson", "translate", "urlize", "wordwrap", "zfill",
})  # fmt: skip
_WIDE_FIELD = re.compile(r"%[^a-z%]*?(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")

_deadline: ContextVar[float] = ContextVar("deadline")


class Refusal(TemplateError):
    """The template called `raise_exception`: it does not accept the conversation."""


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise SecurityError(f"it is longer than {MAX_SOURCE} characters")
    sandbox = _Sandbox()
    tree = _Bounding().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


def render(template: Template, variables: Mapping[str, Any]) -> str:
    _deadline.set(time.thread_time() + MAX_SECONDS)
    _written.set([0])
    return template.render(variables)


_written: ContextVar[list[int]] = ContextVar("written")


def _check(size: int = 0) -> None:
    if size > MAX_CHARACTERS:
        raise SecurityError(f"it makes more than {MAX_CHARACTERS} characters of text")
    if time.thread_time() > _deadline.get():
        raise SecurityError(f"it ran for more than {MAX_SECONDS:g} seconds")


def _size(value: Any) -> int:
    """About how long a value is as text. Shared parts count each time, as they would print."""
    size, pending = 0, [value]
    while pending and size <= MAX_CHARACTERS:
        value = pending.pop()
        if isinstance(value, str | bytes):
            size += len(value)
        elif isinstance(value, int) and value.bit_length() > _MAX_INTEGER_BITS:
            raise SecurityError("it makes a huge number")
        elif isinstance(value, list | tuple | dict):
            size += _ITEM * len(value)
            pending += [*value, *value.values()] if isinstance(value, dict) else value
    return size


def _bounded(value: Any) -> Any:
    _check(_size(value))
    return value


def _check_before(name: str, subject: Any, arguments: Iterable[Any]) -> None:
    """Refuse an operation that could exhaust memory in one go."""
    if name in ("format", "format_map", "%") and isinstance(subject, str):
        if _WIDE_FIELD.search(subject):
            raise SecurityError("it formats a huge field")
        _check((subject.count("%") + subject.count("{")) * _size(list(arguments)))
    elif name in _MULTIPLYING:
        factors = [abs(item) if isinstance(item, int) else _size(item) for item in arguments]
        _check(max(_size(subject), _ITEM) * max(factors, default=0) // _ITEM)


def _listed(value: Any) -> Any:
    return list(value) if isinstance(value, Iterator | range) else value


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    skipped = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these its context first

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if name in _MULTIPLYING or name == "format":
            arguments = tuple(map(_listed, arguments))
            _check_before(name, arguments[skipped], [*arguments[skipped + 1 :], *options.values()])
        result = function(*arguments, **options)
        return _steps(result) if isinstance(result, Iterator) else _bounded(result)

    return guarded


def _steps(items: Iterable[Any]) -> Iterator[Any]:
    size = 0
    for item in items:
        size += len(item) if isinstance(item, str) else _ITEM
        _check(size)
        yield item


def _write(value: Any) -> str:
    """Counts all output, also that which a macro or a block collects."""
    text = str(value)
    written = _written.get()
    written[0] += len(text)
    _check(written[0] // 4)  # text is written again by each macro that it passes through
    return text


class _Bounding(NodeTransformer):
    """Puts a check on each loop, each output, and each expression that builds a larger value."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = self._through("steps", node.iter)
        elif isinstance(node, nodes.Output):
            node.nodes = [self._through("write", child) for child in node.nodes]
        elif isinstance(node, nodes.Concat | nodes.Add | nodes.List | nodes.Dict) or (
            isinstance(node, nodes.Tuple) and node.ctx == "load"
        ):
            return self._through("bounded", node)
        return node

    @staticmethod
    def _through(check: str, node: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, f"pyengine.{check}", [], [], None, None, lineno=node.lineno)


class _Generation(Extension):
    """`{% generation %}` marks the assistant's text for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    def __repr__(self) -> str:
        return "<Namespace>"  # its contents may be shared without bound


def _raise_exception(message: object) -> NoReturn:
    raise Refusal(str(message))


def _strftime_now(layout: str) -> str:
    _check(len(layout) * 1024)
    return datetime.now().strftime(layout)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _at_run_time(function: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja evaluates constant expressions as it compiles, but not those that want a context."""
    return pass_context(lambda context, value: function(value))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=[loopcontrols, _Generation],
            optimized=False,
        )
        del self.globals["lipsum"]
        self.globals.update(
            namespace=_Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: _guarded(name, function) for name, function in filters.items()}
        for name, check in ("steps", _steps), ("write", _write), ("bounded", _bounded):
            self.filters[f"pyengine.{name}"] = _at_run_time(check)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the attribute {attribute!r} of a {type(obj).__name__}")

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            arguments = tuple(map(_listed, arguments))
            given = [value for key, value in options.items() if not key.endswith("_vars")]
            if method.__name__ == "join" and arguments:
                _check_before("join", arguments[0], [subject])
            else:
                _check_before(method.__name__, subject, [*arguments, *given])
        _check()
        return _bounded(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%":
            _check_before("%", left, [right])
        elif operator == "*":
            for items, times in (left, right), (right, left):
                _check(_size(items) * times if isinstance(times, int) else 0)
        elif isinstance(left, int) and isinstance(right, int):
            _bounded(1 << min(max(left.bit_length() * right, 0), _MAX_INTEGER_BITS))
        return _bounded(super().call_binop(context, operator, left, right))
