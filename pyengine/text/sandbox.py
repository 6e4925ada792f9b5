"""Jinja as transformers sets it up, but on a budget: a template is untrusted code."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError, TemplateError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from pyengine.text import budget
from pyengine.text.budget import Budget, Overrun, check_size
from pyengine.text.guards import GuardedFilter, Guards, Namespace

MAX_SOURCE = 2**17

_QUICK_TESTS = {"defined", "undefined", "none", "true", "false", "string", "mapping", "iterable"}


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
    with Budget(variables["messages"]):
        return budget.output(template.root_render_func(template.new_context(dict(variables))))


class _Sandbox(Guards, ImmutableSandboxedEnvironment):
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
            namespace=Namespace, raise_exception=_raise_exception, strftime_now=_strftime_now
        )
        filters: dict[str, Any] = {**self.filters, "tojson": _to_json}
        self.filters = {name: GuardedFilter(name, function) for name, function in filters.items()}
        for check in budget.steps, budget.written, budget.built, budget.added, budget.timed:
            self.filters[f"pyengine.{check.__name__}"] = check

    def unsafe_undefined(self, obj: Any, attribute: str) -> NoReturn:
        raise SecurityError(f"it reaches for the attribute {attribute!r} of a {type(obj).__name__}")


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
