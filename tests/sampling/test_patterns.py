"""A pattern means to a reply what it means in its own dialect."""

import itertools
import json
import random
import re
from typing import Annotated

import pydantic
import pytest
from support.grammars import VOCABULARY_SIZE, accepts, tool_tokenizer
from support.schemas import text

from pyengine import InvalidReplyError
from pyengine.sampling import Grammars

pytestmark = pytest.mark.filterwarnings("ignore:Possible (nested )?set:FutureWarning")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return tool_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="module")
def grammars(tokenizer):
    return Grammars(tokenizer, VOCABULARY_SIZE)


@pytest.fixture(scope="module")
def allowed(grammars, tokenizer):
    """Those of the replies that a compiled pattern allows, or a schema with a pattern's text."""

    def allows(pattern, reply):
        if isinstance(pattern, str):
            pattern, reply = text(pattern=pattern), json.dumps(reply, ensure_ascii=False)
        return accepts(grammars.constraint(pattern), tokenizer, reply)

    return lambda pattern, replies: [reply for reply in replies if allows(pattern, reply)]


@pytest.mark.parametrize("form", [re.compile, lambda pattern: text(pattern=f"^(?:{pattern})$")])
@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        ("a++[ab]", "ab", "aa"),
        ("(?>a+)[ab]", "ab", "aa"),
        (r"([ab])\1", "aa", "ab"),
        ("(a)?(?(1)b|c)", "ab", "ac"),
        (".(?<!a)b", "cb", "ab"),
        (r"(?!\.)(?!.*\.\.)[a.]+", "a.a", "a..a"),
        (r"a\b.", "a-", "ab"),
        ("(a(,|$))+", "a,a", "aa"),
    ],
)
def test_what_a_grammar_cannot_say_is_checked(grammars, tokenizer, form, pattern, good, bad):
    schema = form(pattern)
    spelled = json.dumps if isinstance(schema, dict) else str
    assert accepts(grammars.constraint(schema), tokenizer, spelled(good))
    assert grammars.constraint(schema).grammar.parse(spelled(good)) == good
    with pytest.raises(InvalidReplyError, match="pattern"):
        grammars.constraint(schema).grammar.parse(spelled(bad))


def test_each_dialect_has_its_own_words_and_digits(allowed, grammars, tokenizer):
    replies = ["Rene1", "René1", "Rene१", "Ren-1"]
    assert allowed(re.compile(r"\w+\d"), replies) == replies[:3]
    assert allowed(r"^\w+\d$", replies) == replies[:1]
    assert allowed(r"^[^\W]\W\D$", ["aé१", "éé१", "aaa"]) == ["aé१"]

    typed = Annotated[str, pydantic.Field(pattern=r"^\w{1,50}\d$")]
    for reply in replies:
        assert accepts(grammars.constraint(typed), tokenizer, f'"{reply}"') == ("-" not in reply)
    assert grammars.constraint(typed).grammar.parse('"René1"') == "René1"


@pytest.mark.parametrize(
    ("pattern", "named"),
    [
        ("a**", "multiple repeat"),
        ("(?U)a", "unknown extension"),
        ("a{99999999999}", "too large"),
        pytest.param("(" * 5000 + ")" * 5000, "recursion", id="deep"),
        ("((a{999}){999}){999}", "too large"),
        ("a)", "parenthesis"),
    ],
)
def test_what_cannot_be_read_is_refused(allowed, pattern, named):
    with pytest.raises(ValueError, match=named):
        allowed(pattern, ["a"])


@pytest.mark.parametrize(
    ("pattern", "replies"),
    [
        ("a{1, 2}", ["a", "a{1, 2}"]),
        ("a{,2}b{", ["b{", "aab{", "aaab{"]),
        (r"\<a\>\Z", ["a", "<a>"]),
        (r"[+--a]", ["+", ",", "-", "a", "b"]),
        (r"[a&&b~~c]", ["a", "&", "~", "d"]),
        ("[[:alpha:]]", ["b", "a]"]),
        (r"\101[\b]\N{DIGIT ONE}(?#note)/", ["A\b1/", "A1/"]),
        ("(?x) a [ ] b  # note", ["a b", "ab"]),
        (r"\D", ["a", "1"]),
        (r"[^\w]", ["-", "a"]),
        (r"[\w\W]", ["-", "é", "\n"]),
        (r"\S", ["a", "\x1c", "\xa0"]),
        (r"(?a)\W\s", ["é ", "é\xa0", "a "]),
        ("(?i)[^a-z]", ["1", "A", "\u0130", "\u212a"]),
        ("(?ai)k", ["K", "\u212a"]),
        ("(?i:é)a(?s:.).", ["Éa\nb", "ÉA\nb", "éa\n\n"]),
        ("^a|b$", ["a", "ax", "xa", "xb", "bx"]),
        ("(^|,)a(,|$)", ["a", "x,a", "xa", "a,x", "ax"]),
        ("[$^]a", ["x$ax", "a"]),
        ("", ["", "a"]),
        (r"^(?=.*[A-Z])(?=.*\d)(?=.{3,4}$).+", ["aB1", "ab1", "B1", "aBc", "aB1aa"]),
        ("(?=a).b", ["ab", "bb", "xab"]),
    ],
)
def test_syntax_that_rust_reads_otherwise(allowed, pattern, replies):
    assert allowed(re.compile(pattern), replies) == [r for r in replies if re.fullmatch(pattern, r)]
    assert allowed(pattern, replies) == [r for r in replies if re.search(pattern, r)]


def test_flags_may_be_given_beside_the_pattern(allowed):
    assert allowed(re.compile("a .  # note", re.I | re.S | re.X), ["A\n", "a b"]) == ["A\n"]


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^\p{Lu}[\p{Ll}\d]\PL$", ["Éé-", "A1-"], ["éé-", "AA-", "Aaa"]),
        (r"^(?<first>a)\u{1F642}\z", ["a🙂"], ["a🙂b"]),
        (r"^[\w-.]$", ["a", "-", "."], [",", "é"]),
        (r"^\ud83d\ude42[^]*\cJ$", ["🙂\n\n"], ["🙂"]),
        (r"^[\w\-.-\d]$", ["-", ".", "1"], ["/"]),
        (r"^\\p{2}$", [r"\pp"], ["a"]),
    ],
)
def test_a_schema_may_use_the_syntax_of_javascript_and_pydantic(allowed, pattern, good, bad):
    assert allowed(pattern, good + bad) == good


def random_pattern(chance, depth=2):
    if not depth:
        return chance.choice(["a", "B", ".", "[^a]", r"\w", r"[\W\d]", "[a-b]", "-"])
    left, right = (random_pattern(chance, depth - 1) for _ in range(2))
    forms = ["{}{}", "({}|{})", "({})*{}", "{}({})+?", "(?i:{}){}", "({}|){{,2}}{}"]
    return chance.choice(forms).format(left, right)


@pytest.mark.parametrize("seed", range(6))
def test_random_patterns(allowed, seed):
    chance = random.Random(seed)
    pattern = chance.choice(["", "^"]) + random_pattern(chance) + chance.choice(["", "$", "|^b"])
    replies = ["".join(each) for size in range(4) for each in itertools.product("ab-", repeat=size)]
    assert allowed(re.compile(pattern), replies) == [r for r in replies if re.fullmatch(pattern, r)]
    assert allowed(pattern, replies) == [r for r in replies if re.search(pattern, r)]
