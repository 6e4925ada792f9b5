"""Jinja as transformers sets it up, but on a budget: a template is untrusted code."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime
from functools import wraps
from typing import Any, NoReturn

from jinja2 import Template, nodes, pass_context
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace
from jinja2.visitor import NodeTransformer

from pyengine.text.budget import Budget, Overrun, check_size, foresee

MAX_SOURCE = 2**17

_DICT_ATTRIBUTES = frozenset(dir(dict))
_PLAIN_ATTRIBUTES: dict[type, set[str]] = {
    LoopContext: {"first", "last", "index", "index0"},
    str: {"startswith", "endswith", "split", "strip", "lstrip", "rstrip"},
}
_QUICK_TESTS = {"defined", "undefined", "none", "true", "false", "string", "mapping", "iterable"}

_budget: ContextVar[Budget] = ContextVar("budget")


class Refusal(TemplateError):
    """The template called `raise_exception`: it does not accept the conversation."""


def compile_template(source: str) -> Template:
    if len(source) > MAX_SOURCE:
        raise Overrun(f"it is longer than {MAX_SOURCE} characters")
    sandbox = _Sandbox()
    tree = _Bounding().visit(sandbox.parse(source), False)
    template = sandbox.from_string(tree.set_environment(sandbox))
    template.globals = dict(template.globals)  # each rendering copies them, and a ChainMap is slow
    return template


def render(template: Template, variables: Mapping[str, Any]) -> str:
    _budget.set(Budget(variables["messages"]))
    pieces, size = [], 0
    for piece in template.generate(variables):
        pieces.append(piece)
        size += len(piece)
        check_size(size)
    return "".join(pieces)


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
        for check in Budget.steps, Budget.written, Budget.built, Budget.added, Budget.timed:
            self.filters[f"pyengine.{check.__name__}"] = _as_filter(check)

    def getattr(self, obj: Any, attribute: str) -> Any:
        """Jinja's own answer, without its tests for a dozen types where none can apply."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _PLAIN_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is _Namespace:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the attribute {attribute!r} of a {type(obj).__name__}")

    def call(self, context: Context, function: Any, /, *arguments: Any, **options: Any) -> Any:
        method = getattr(function, "__wrapped__", function)  # the sandbox wraps str.format
        if isinstance(subject := getattr(method, "__self__", None), str | bytes | int):
            arguments = tuple(map(_listed, arguments))
            if method.__name__ == "join" and arguments:
                foresee("join", arguments[0], [subject])
            else:
                named = [options[key] for key in options.keys() - {"_loop_vars", "_block_vars"}]
                foresee(method.__name__, subject, [*arguments, *named])
        _budget.get().spend()
        return _budget.get().built(super().call(context, function, *arguments, **options))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        foresee(operator, left, [right])
        return _budget.get().built(super().call_binop(context, operator, left, right))


def _as_filter(check: Callable[..., Any]) -> Callable[..., Any]:
    # Jinja evaluates constant expressions as it compiles, but not those that want a context.
    return pass_context(lambda context, *values: check(_budget.get(), *values))


def _guarded(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    first = int(hasattr(function, "jinja_pass_arg"))  # Jinja passes these its context first

    @wraps(function)
    def guarded(*arguments: Any, **options: Any) -> Any:
        if name in ("join", "sum"):
            arguments = tuple(map(_listed, arguments))
        named = [options[key] for key in sorted(options, reverse=True)]  # "old" before "new"
        foresee(name, arguments[first], [*arguments[first + 1 :], *named])
        result, budget = function(*arguments, **options), _budget.get()
        return budget.steps(result) if isinstance(result, Iterator) else budget.built(result)

    return guarded


def _listed(value: Any) -> Any:
    return _budget.get().built(list(value)) if isinstance(value, Iterator) else value


class _Bounding(NodeTransformer):
    """Puts a check on each loop, each expression that builds or searches a value, and held output.

    Output is `held` within a macro or the like. The rest goes straight to `render`'s own check.
    """

    def generic_visit(self, node: nodes.Node, held: bool) -> nodes.Node:
        if isinstance(node, nodes.Add):
            return self._through("added", *(self.visit(term, held) for term in _terms(node)))
        node = super().generic_visit(node, held or not _streams(node))
        if isinstance(node, nodes.For):
            node.iter = self._through("steps", node.iter)
        elif isinstance(node, nodes.Output) and held:
            node.nodes = [self._through("written", child) for child in node.nodes]
        elif _builds(node):
            return self._through("built", node)
        elif _searches(node):
            return self._through("timed", node)
        return node

    @staticmethod
    def _through(check: str, node: nodes.Node, *more: nodes.Node) -> nodes.Filter:
        return nodes.Filter(node, f"pyengine.{check}", [*more], [], None, None, lineno=node.lineno)


def _terms(node: nodes.Expr) -> list[nodes.Expr]:
    return [*_terms(node.left), node.right] if isinstance(node, nodes.Add) else [node]


def _streams(node: nodes.Node) -> bool:
    if isinstance(node, nodes.For):
        return not node.recursive
    return isinstance(node, nodes.Template | nodes.If | nodes.Scope)


def _builds(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Getitem):
        return isinstance(node.arg, nodes.Slice)
    if isinstance(node, nodes.Tuple):
        return node.ctx == "load"
    return isinstance(node, nodes.Concat | nodes.List | nodes.Dict)


def _searches(node: nodes.Node) -> bool:
    """Whether an expression can take long over a large value, although its result is small."""
    if isinstance(node, nodes.Compare):
        return any(
            each.op in ("in", "notin") or not isinstance(each.expr, nodes.Const)
            for each in node.ops
        )
    if isinstance(node, nodes.Test):
        return node.name not in _QUICK_TESTS
    if isinstance(node, nodes.Getitem):
        return not isinstance(node.arg, nodes.Const)  # a key is hashed
    return isinstance(node, nodes.Sub)  # of two dicts' keys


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
    check_size(len(layout) * 1024)  # a field may state its width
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
