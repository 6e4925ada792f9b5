import json
import subprocess
import sys

import jinja2.sandbox
import pytest

from pyengine.text import budget, sandbox


def render(source, variables):
    template = sandbox.compile_template(source)
    with budget.Budget(0).charged():
        return template.render(variables)


def repeated(start, step):
    return (
        f"{{% set n = namespace(x={start}) %}}"
        f"{{% for i in range(99) %}}{{% set n.x = {step} %}}{{% endfor %}}{{{{ n.x }}}}"
    )


def chained(step):
    """An iterator within an iterator, deeper than Python's stack could follow."""
    return (
        "{% set n = namespace(x=[1] | select) %}"
        f"{{% for i in range(3000) %}}{{% set n.x = {step} %}}{{% endfor %}}"
    )


def unrolled(value, expression):
    """Slow work in no loop, which builds nothing."""
    return f"{{% set a = {value} %}}{{% set b = {value} %}}" + (
        f"{{% if {expression} %}}{{% endif %}}" * 900
    )


LOOPS = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
RUNAWAYS = {
    "{{ ''.__class__.__mro__ }}": "__class__",
    "{% for m in [1] %}{{ loop._iterator }}{% endfor %}": "_iterator",
    "{{ raise_exception.__globals__ }}": "__globals__",
    "{{ '{0.__class__}'.format(1) }}": "__class__",
    "{{ '{{{a[0].__doc__}'.format(a=[1]) }}": "__doc__",
    "{{ messages.append(1) }}": "append",
    "{% include 'other' %}": "loader",
    "{{ lipsum(10**9) }}": "lipsum",
    "{{ range(10**9) | list }}": "Range too big",
    LOOPS.replace("BODY", ""): "seconds",
    LOOPS.replace("BODY", "text " * 999): "characters",
    "{% set x %}" + LOOPS.replace("BODY", "{{ 'a' * 9**7 }}") + "{% endset %}": "characters",
    "{% macro f() %}" + LOOPS.replace("BODY", "text " * 999) + "{% endmacro %}{{ f() }}": "seconds",
    "{% for i in [1] recursive %}" + LOOPS.replace("BODY", "a" * 9999) + "{% endfor %}": "seconds",
    "{% set a = 'a' * 10**7 %}{{ a" + " + a" * 150 + " }}": "characters",
    "{% set a = ['a' * 99] * 10**4 %}{{ a" + " + a" * 150 + " }}": "characters",
    "{{ {'pop': 1}.pop('pop') }}": "pop",
    "{% set n = namespace() %}{{ n.__class__ }}": "__class__",
    "{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}": "recursion",
    "{% macro f(n) %}{{ n and f(n - 1) ~ f(n - 1) }}{% endmacro %}{{ f(50) }}": "seconds",
    "{{ 'a' * 10**10 }}": "characters",
    "{{ 9**(9**9) }}": "huge number",
    "{{ 'a'.ljust(10**10) }}": "characters",
    "{{ 'a' | center(width=10**10) }}": "characters",
    "{{ '%9999999999d' % 1 }}": "huge field",
    "{{ '{:{}}'.format(1, 10**10) }}": "huge field",
    "{{ '%(a)--9999999999s' % {'a': 1} }}": "huge field",
    "{{ ['%9999999999d'] | format(1) }}": "huge field",
    "{{ ('a' * 10**6).replace('a', 'b' * 10**6) }}": "characters",
    "{{ range(99999) | map('string') | join('b' * 10**6) }}": "characters",
    "{{ ('a' * 10**7).rfind('a' * 10**5 + 'b' + 'a' * 10**5) }}": "characters",
    repeated("'a'", "n.x ~ n.x"): "characters",
    repeated("'a'", "n.x + n.x"): "characters",
    repeated("'a' * 999", "[n.x, n.x]"): "characters",
    repeated("3", "n.x * n.x"): "characters",
    chained("n.x | select | select") + "{{ n.x | list | length / 0 }}": "by zero",
    unrolled("'a' * 10**7", "'ab' in a"): "seconds",
    unrolled("'a' * 10**7", "a is lower"): "seconds",
    unrolled("['a' * 10**7]", "a == b"): "seconds",
    unrolled("{'a' * 10**7: 1}.items()", "a - b"): "seconds",
    repeated("'a'", "namespace(a=n.x, b=n.x)") + "{{ 1 / 0 }}": "by zero",
    "{{ 1 }}" * 20000: "longer than",
}
CHILD = """
import json, resource, sys
from pyengine.text import budget, sandbox

resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
for source, expected in json.load(sys.stdin).items():
    budget.SECONDS = 0.05 if expected == "seconds" else 2
    try:
        template = sandbox.compile_template(source)
        with budget.Budget(0).charged():
            print(len(template.render(messages=[])))
    except Exception as error:
        print(repr(error))
"""


@pytest.fixture(scope="module")
def outcomes():
    """One child runs them all, with its memory and time limited in case one gets away."""
    command = [sys.executable, "-c", CHILD]
    output = subprocess.check_output(command, input=json.dumps(RUNAWAYS), text=True, timeout=120)
    return dict(zip(RUNAWAYS, output.splitlines(), strict=True))


@pytest.mark.parametrize("source", RUNAWAYS, ids=range(len(RUNAWAYS)))
def test_a_runaway_template_is_stopped(source, outcomes):
    assert RUNAWAYS[source] in outcomes[source]


@pytest.mark.parametrize(
    "expression",
    [
        "d.a, d['a'], d.absent is defined, d['absent'] is defined, d[1], d[[]] is defined",
        "d['items'], d.items() | list, d.get('a'), d.get('absent', 3), d['keys']() | list",
        "n.x, n['x'], n.absent is defined, n is mapping, n is iterable, namespace(d).a",
        "f(1), f(1, b=3), f('<' | safe), dict(self=1, context=2, function=3)",
        "'a b'.split(maxsplit=1), 'aa'.replace('a', 'b', 1), '{}-{x}'.format(1, x=2)",
        "f(1, 2), g(1), g(1, 2), g(1, x=2), '{0.a} {0[a]}'.format(d), '{{{!r:>5}}}'.format('a')",
        "' A\\n' | trim, 'xax' | trim('x'), 'xa' | trim(chars='x'), 'İA' | lower, 1 | lower",
        "'{{a: {}}}'.format(1), '(c) 2024 {}'.format(1), '(c) 2024, 5%% 2025 %s' | format(1)",
        "'a' | string, d.absent | trim, ' < ' | safe | trim | e, ' < ' | trim | e",
        "'-'.join(d.items() | map('first') | map('string')), [1, 2] | map('abs') | sum",
        "loop.length, loop.previtem is defined, loop.nextitem, loop.cycle('a', 'b'), loop.last",
        "'a' | replace(new='b', old='a'), d.absent | default('x'), [d] | map(attribute='a') | list",
    ],
)
def test_the_checks_change_no_result(expression):
    source = (
        "{% set n = namespace(x=1) %}{% set n.x = n.x + 1 %}"
        "{% macro f(a, b=2) %}{{ a }}{{ b }}{% endmacro %}"
        "{% macro g(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}"
        "{% for i in [1, 2] %}{{ [" + expression + "] }}{% endfor %}"
    )
    variables = {"messages": [], "d": {"a": "b", "items": "c", 1: "d"}}
    expected = jinja2.sandbox.ImmutableSandboxedEnvironment().from_string(source).render(variables)
    assert render(source, variables) == expected


@pytest.mark.parametrize("call", ["f('<')", "f(a='<')"])
def test_a_macros_output_is_escaped_as_jinja_does(call):
    source = (
        "{% autoescape true %}{% macro f(a) %}<{{ a }}{% endmacro %}{{ CALL }}{% endautoescape %}"
    ).replace("CALL", call)
    assert render(source, {"messages": []}) == "<&lt;"
