"""Regular expressions of Python and of JSON Schema, restated for llguidance's Rust dialect.

The dialects give the same text different meanings, so none is passed through. Python's own parser
reads a pattern, and its tree is written out in the few forms that leave no doubt.
"""

import re
import warnings
from collections.abc import Sequence
from functools import cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

# JSON can write these only as \u escapes, which replies may not use.
UNWRITABLE = r"\x00-\x07\x0b\x0e-\x1f\x7f"

_ANY_TEXT = "(?s:.*)"
_ASCII_CLASSES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\t-\r\x20"}
_UNICODE_CLASSES = {"DIGIT": r"\p{Nd}", "WORD": r"\p{L}\p{N}_", "SPACE": r"\s\x1c-\x1f"}
_STARTS = ((_parser.AT, _parser.AT_BEGINNING), (_parser.AT, _parser.AT_BEGINNING_STRING))
_ENDS = ((_parser.AT, _parser.AT_END), (_parser.AT, _parser.AT_END_STRING))
_REFUSED = {
    "POSSESSIVE_REPEAT": "possessive quantifiers, such as ++",
    "ATOMIC_GROUP": "atomic groups",
    "GROUPREF": "backreferences",
    "GROUPREF_EXISTS": "conditional groups",
    "AT": r"\b, \B, or an anchor that is repeated or not at its end of the pattern",
    **dict.fromkeys(["ASSERT", "ASSERT_NOT", "FAILURE"], "look-around"),
}
# What JavaScript and pydantic write in a schema's pattern, and Python does not read.
_FOREIGN = re.compile(
    r"(?P<surrogate>\\(u|U0000|[ux]\{0*)[dD][89a-fA-F]\w\w|[\ud800-\udfff])"
    r"|(?P<property>\\[pP](\{[\w =]+\}|\w))|\\[ux]\{(?P<code>[0-9A-Fa-f]{1,6})\}"
    r"|(?P<group>\(\?<\w+>)|(?P<hyphen>\\[dwsDWS]-)|\\."
)
_FIRST_SURROGATE = 0xD800

Node = tuple[Any, Any]  # of the parser's tree: an operation and its argument


def terminal_of(pattern: re.Pattern[str]) -> str:
    """A Lark terminal for the texts that match the pattern whole."""
    if not isinstance(pattern.pattern, str):
        raise TypeError("schema's regular expression must be compiled from str, not bytes")
    return f"/{_restated(pattern.pattern, _Writer(pattern.flags), around='')}/"


def within_json(pattern: str) -> str:
    """A pattern, anchored at both ends, for the JSON strings in which this one is found."""
    stand_ins: dict[str, int] = {}

    def in_python(match: re.Match[str]) -> str:
        if name := match["property"]:  # no text has a surrogate, so one can stand for it
            return chr(stand_ins.setdefault(name, _FIRST_SURROGATE + len(stand_ins)))
        if match["surrogate"]:
            raise _refusal("surrogates")
        if match["code"]:
            return _spelled(int(match["code"], 16))
        if match["group"]:
            return "(?:"
        return match[0].replace("-", r"\-") if match["hyphen"] else match[0].replace(r"\z", r"\Z")

    text = _FOREIGN.sub(in_python, pattern)
    writer = _Writer(0, UNWRITABLE, {code: name for name, code in stand_ins.items()})
    return f"^{_restated(text, writer, around=_ANY_TEXT)}$"


def _restated(pattern: str, writer: "_Writer", around: str) -> str:
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # of sets like [[a]
            tree = _parser.parse(pattern, writer.flags)
        return f"(?:{writer._replace(flags=tree.state.flags).sequence(tree, around, around)})"
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"the schema's pattern {pattern!r:.80} cannot be read: {error}") from None


class _Writer(NamedTuple):
    """`before` and `after` are what may lie beyond an end of the pattern, and None within it."""

    flags: int
    banned: str = ""
    properties: dict[int, str] | None = None

    def sequence(self, tree: Sequence[Node], before: str | None, after: str | None) -> str:
        nodes = list(tree)
        start, stop = 0, len(nodes)
        while before is not None and start < stop and nodes[start] in _STARTS:
            before, start = "", start + 1
        while after is not None and start < stop and nodes[stop - 1] in _ENDS:
            after, stop = "", stop - 1
        return "".join(
            self.node(nodes[at], before if at == start else None, after if at == stop - 1 else None)
            for at in range(start, stop)
        ) or (before or after or "")

    def node(self, node: Node, before: str | None, after: str | None) -> str:
        operation, argument = node
        match operation.name:
            case "SUBPATTERN":
                _, added, removed, inner = argument
                flags = self.flags & ~re.ASCII if added & re.UNICODE else self.flags
                writer = self._replace(flags=(flags | added) & ~removed)
                return writer.sequence(inner, before, after)
            case "BRANCH":
                return f"(?:{'|'.join(self.sequence(each, before, after) for each in argument[1])})"
            case "MAX_REPEAT" | "MIN_REPEAT":  # laziness does not change which texts match
                least, most, inner = argument
                most = "" if most == _parser.MAXREPEAT else most
                text = f"(?:{self.sequence(inner, None, None)}){{{least},{most}}}"
            case "ANY":
                text = "(?s:.)" if self.flags & re.DOTALL else "."
            case "LITERAL" if chr(argument).isalnum() and not self.flags & re.IGNORECASE:
                text = chr(argument)  # which compiles much faster than a set
            case "LITERAL":
                text = self.one_of([node])
            case "NOT_LITERAL":
                text = self.one_of([(_parser.NEGATE, None), (_parser.LITERAL, argument)])
            case "IN":
                text = self.one_of(argument)
            case name:
                raise _refusal(_REFUSED.get(name, name))
        return f"{before or ''}{text}{after or ''}"

    def one_of(self, members: Sequence[Node]) -> str:
        r"""What the set holds both if \d and \w are ASCII and if they are not.

        Nobody wants a postcode in Tamil digits, but to Python they are no \D either.
        """
        negation = "^" if members[0][0] is _parser.NEGATE else ""
        listed = self.listed(members)
        classes = [which.name for kind, which in members if kind is _parser.CATEGORY]
        wide = _ASCII_CLASSES if self.flags & re.ASCII else _UNICODE_CLASSES
        sets = [
            f"[{negation}{listed}{''.join(_class(name, reading) for name in classes)}]"
            for reading in (_ASCII_CLASSES | {"SPACE": wide["SPACE"]}, wide)
        ]
        # llguidance matches a lone unwritable character to no text at all, and lets `"` and a
        # backslash through any set that has every control character, such as [^"].
        sets += [f"[^{self.banned}]"] if self.banned else []
        return f"[{'&&'.join(dict.fromkeys(sets))}]"

    def listed(self, members: Sequence[Node]) -> str:
        """A set's characters and ranges, in each case that Python would match."""
        names = self.properties or {}
        codes = [code for kind, code in members if kind is _parser.LITERAL]
        ranges = [ends for kind, ends in members if kind is _parser.RANGE]
        text = "".join(names.get(code) or _spelled(code) for code in codes)
        text += "".join("-".join(map(_spelled, ends)) for ends in ranges)
        if not text or not self.flags & re.IGNORECASE:
            return text
        if names.keys() & codes:
            raise _refusal(r"\p where case is ignored")
        others = re.findall(f"[{text}]", _cased(), self.flags & (re.IGNORECASE | re.ASCII))
        return text + "".join(others)


def _class(name: str, reading: dict[str, str]) -> str:
    return f"[{'^' if '_NOT_' in name else ''}{reading[name.rpartition('_')[2]]}]"


def _spelled(code: int) -> str:
    """As both dialects read it, in a set or outside one."""
    return rf"\x{code:02x}" if code < 0x100 else rf"\U{code:08x}"


@cache
def _cased() -> str:
    """The characters that have another case. All lie in the first two planes."""
    return "".join(each for each in map(chr, range(0x20000)) if each.lower() != each.upper())


def _refusal(what: str) -> ValueError:
    return ValueError(f"the schema's pattern cannot be enforced with {what}; rewrite it without")
