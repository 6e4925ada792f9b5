"""Regular expressions of Python and of JSON Schema, restated for llguidance's Rust dialect.

The dialects give the same text different meanings, so none is passed through. Only a pattern's
structure is read here. What a set such as `[^\\w-]` holds is asked of the engine that will check
the finished text. What a grammar cannot say, such as a back-reference, is left to that check.
"""

import re
import sys
from collections.abc import Callable
from enum import Enum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import regex

from pyengine.schemas.time_limit import seconds_left

ANY_TEXT = "(?s:.*)"
_NO_SURROGATE = [(0, 0xD7FF), (0xE000, sys.maxunicode)]
# JSON writes the other control characters only as \u escapes, which replies may not use.
_WRITABLE_IN_JSON = [(8, 10), (12, 13), (0x20, 0x7E), (0x80, 0xD7FF), (0xE000, sys.maxunicode)]
_MOST_COPIES = 5_000  # `regex` compiles x{n} to n copies of x

_SET = r"\[\^?\]?(?:\\.|[^\]\\])*\]"
_TOKEN = re.compile(
    r"(?P<comment>\(\?\#[^)]*\))"
    r"|(?P<flags>\(\?(?P<on>[aimsux]*)(-(?P<off>[imsx]+))?[:)])"
    r"|(?P<look_around>\(\?<?[=!])"
    r"|(?P<reference>\(\?P=\w+\)|\\(?![0-7]{3})[1-9]\d?)"
    r"|(?P<condition>\(\?\(\w+\))"
    r"|(?P<group>\((\?P?<\w+>|\?>|(?![?*])))"
    r"|(?P<repeat>([*+?]|\{(?!\})(?P<least>[0-9]*)(,(?P<most>[0-9]*))?\})[?+]?)"
    r"|(?P<start>\^|\\A)|(?P<end>\$|\\[Zz])|(?P<boundary>\\[bB])"
    rf"|(?P<character>{_SET}|\\[NpP]\{{[^}}]+\}}|\\(x..|u.{{4}}|U.{{8}}|[0-7]{{1,3}}|[pP]?.)|[^(])",
    re.DOTALL,
)
_VERBOSE_GAP = re.compile(r"([ \t-\r]|#.*)*")
_SIMPLE_REPEATS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_FLAGS = {"a": re.ASCII, "i": re.IGNORECASE, "s": re.DOTALL, "x": re.VERBOSE}

_SCHEMA_TOKEN = re.compile(rf"\[\^\](?=[*+])|{_SET}|\\k<\w+>|\\[bB$\[\\]|\\[dDwW]|\$", re.DOTALL)
_SET_MEMBER = re.compile(r"-?\\[dDwWsS]-?|\\.|\[", re.DOTALL)
_CODE = re.compile(
    r"(?P<pair>\\u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w)"
    r"|\\[ux]\{(?P<hex>[0-9A-Fa-f]{1,6})\}|\\c(?P<control>[A-Za-z])|\\."
)
_ASCII_CLASSES = {
    r"\d": "0-9",
    r"\D": r"\x00-/:-\U0010ffff",
    r"\w": "_0-9A-Za-z",
    r"\W": r"`\x00-/:-@\[-\^{-\U0010ffff",
}


class _Anchor(Enum):
    START = "start"
    END = "end"


class _LookAhead(NamedTuple):
    inner: "_Group"


# A node that is a str is in Rust's dialect already. A group is a list of alternative sequences.
_Node = str | _Anchor | _LookAhead | list[list["_Node"]]
_Group = list[list[_Node]]
_Characters = Callable[[str, str], str]  # from a one-character pattern and its flags to a set


def whole_match(pattern: re.Pattern[str]) -> list[str]:
    """Expressions for llguidance, which all match a text if the Python pattern matches it whole."""
    if not isinstance(pattern.pattern, str):
        raise TypeError("schema's regular expression must be compiled from str, not bytes")
    flags = "".join(letter for letter, flag in _FLAGS.items() if pattern.flags & flag)
    return _expressions(_Reader(pattern.pattern, _python_set).read(flags), around="")


@lru_cache(maxsize=256)
def found_in_json(pattern: str) -> list[str]:
    """Expressions for llguidance, which all match a JSON string that has a standard pattern."""
    return _expressions(_Reader(pattern, _json_set).read(""), around=ANY_TEXT)


def is_found(pattern: str, text: str) -> bool:
    """Whether a standard pattern is found in the text. Raises TimeoutError past the time limit."""
    return bool(regex.search(pattern, text, concurrent=True, timeout=seconds_left()))


def standard_pattern(pattern: str, unicode: bool) -> str:
    r"""A schema's pattern as `regex` reads it.

    To JSON Schema, as to JavaScript, \d and \w are ASCII. To pydantic they are `unicode`.
    """
    classes = {} if unicode else _ASCII_CLASSES

    def member(match: re.Match[str]) -> str:
        name = match[0].strip("-")
        if len(name) < 2 and match[0] != "[":
            return match[0]  # an escaped hyphen
        spelled = r"\[" if name == "[" else classes.get(name, name)
        return match[0].replace("-", r"\-").replace(name, spelled)

    def token(match: re.Match[str]) -> str:
        text = match[0]
        if text == "[^]":
            return "(?s:.)"
        if text.startswith("["):
            return "[" + _SET_MEMBER.sub(member, text[1:])
        if text.startswith(r"\k"):
            return f"(?P={text[3:-1]})"
        if text == "$" and "(?m" not in pattern:
            return r"\Z"  # Python's $ would let a final newline through
        return f"[{classes[text]}]" if text in classes else text

    try:
        standard = _SCHEMA_TOKEN.sub(token, _CODE.sub(_python_code, pattern))
        reader = _Reader(standard, lambda atom, flags: "")
        reader.read("")
        if reader.copies > len(standard) + _MOST_COPIES:
            raise ValueError("its repeats are too large")
        regex.compile(standard)
    except (regex.error, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"the schema's pattern {pattern!r:.80} cannot be read: {error}") from None
    return standard


def _python_code(match: re.Match[str]) -> str:
    """JavaScript's and Rust's ways to give a character by its number."""
    if match["pair"]:
        return bytes.fromhex(match[0].replace(r"\u", "")).decode("utf-16-be")
    if match["hex"]:
        return rf"\U{int(match['hex'], 16):08x}"
    if match["control"]:
        return rf"\x{ord(match['control']) % 32:02x}"
    return match[0]


class _Reader:
    def __init__(self, pattern: str, characters: _Characters) -> None:
        self._pattern = pattern
        self._characters = characters
        self._at = 0
        self.copies = 0  # how many nodes there would be with each repeat written out

    def read(self, flags: str) -> _Group:
        whole = self._group(flags)
        if self._at < len(self._pattern):
            raise ValueError("unbalanced parenthesis")
        return whole

    def _group(self, flags: str) -> _Group:
        """The alternatives up to the next closing parenthesis, or to the end."""
        alternatives: _Group = [[]]
        copies_before_last = self.copies
        while token := self._next(flags):
            sequence = alternatives[-1]
            if token[0] == "|":
                alternatives.append([])
            elif token["flags"] and token[0].endswith(")"):
                flags = _changed(flags, token)
            elif token["repeat"] and sequence:
                sequence[-1] = self._repeated(sequence[-1], token, copies_before_last)
            elif not token["comment"]:
                copies_before_last = self.copies
                self.copies += 1
                sequence.append(self._node(token, flags))
        return alternatives

    def _next(self, flags: str) -> re.Match[str] | None:
        if "x" in flags and (gap := _VERBOSE_GAP.match(self._pattern, self._at)):
            self._at = gap.end()
        if self._pattern[self._at : self._at + 1] in ("", ")"):
            return None
        token = _TOKEN.match(self._pattern, self._at)
        if token is None:
            raise ValueError(f"unknown extension at position {self._at}")
        self._at = token.end()
        return token

    def _node(self, token: re.Match[str], flags: str) -> _Node:
        match token.lastgroup:
            case "character":
                return self._characters(token[0], flags.replace("x", ""))
            case "start" | "end":
                return _Anchor(token.lastgroup)
            case "reference":
                return ANY_TEXT
            case "boundary" | "repeat":
                return ""
        inner = self._group(_changed(flags, token))
        self._at += 1
        if token["condition"] and len(inner) == 1:
            inner.append([])
        if token[0] == "(?=":
            return _LookAhead(inner)
        return "" if token["look_around"] else inner

    def _repeated(self, node: _Node, token: re.Match[str], copies_before: int) -> str:
        """Whether a repeat is lazy does not change which texts match."""
        if token[0][0] in _SIMPLE_REPEATS:
            least, most = _SIMPLE_REPEATS[token[0][0]]
        else:
            least = int(token["least"] or 0)
            most = int(token["most"]) if token["most"] else None
            if "," not in token[0]:
                most = least
        self.copies += (self.copies - copies_before) * max(least - 1, 0)
        return f"(?:{_written(node, None, None)}){{{least},{'' if most is None else most}}}"


def _changed(flags: str, token: re.Match[str]) -> str:
    added = token["on"] or ""
    removed = (token["off"] or "") + ("a" if "u" in added else "")
    return "".join(letter for letter in _FLAGS if letter in flags + added and letter not in removed)


def _expressions(pattern: _Group, around: str) -> list[str]:
    """One for the pattern, and one for each look-ahead that it starts with."""
    expressions = [_written(pattern, around, around)]
    before = around
    for node in pattern[0] if len(pattern) == 1 else []:
        if node is _Anchor.START:
            before = ""
        elif isinstance(node, _LookAhead):
            expressions.append(_written(node.inner, before, ANY_TEXT))
        elif node != "":
            break
    return expressions


def _written(node: _Node, before: str | None, after: str | None) -> str:
    """`before` and `after` are what may lie beyond an end of the pattern, and None within it."""
    if isinstance(node, list):
        return f"(?:{'|'.join(_sequence(nodes, before, after) for nodes in node)})"
    text = node if isinstance(node, str) else ""
    return f"{before or ''}{text}{after or ''}"


def _sequence(sequence: list[_Node], before: str | None, after: str | None) -> str:
    nodes = [node for node in sequence if node != "" and not isinstance(node, _LookAhead)]
    while before is not None and nodes[:1] == [_Anchor.START]:
        before = ""
        del nodes[0]
    while after is not None and nodes[-1:] == [_Anchor.END]:
        after = ""
        del nodes[-1]
    last = len(nodes) - 1
    texts = [
        _written(node, before if index == 0 else None, after if index == last else None)
        for index, node in enumerate(nodes)
    ]
    return "".join(texts) or before or after or ""


@lru_cache(maxsize=1024)
def _python_set(atom: str, flags: str) -> str:
    return _rust_set(re, atom, flags, _NO_SURROGATE)


@lru_cache(maxsize=1024)
def _json_set(atom: str, flags: str) -> str:
    return _rust_set(regex, atom, flags, _WRITABLE_IN_JSON)


def _rust_set(engine: Any, atom: str, flags: str, allowed: list[tuple[int, int]]) -> str:
    """The `allowed` characters that the engine matches with a pattern of one character."""
    if atom.isalnum() and "i" not in flags:
        return atom  # which compiles much faster than a set
    seconds_left()
    # Most sets treat all characters past the first few alike, so one can stand for the rest.
    is_simple = atom.isascii() and "i" not in flags and not re.search(r"\\[dswpunDSWPUN]", atom)
    count = 0x201 if is_simple else sys.maxunicode + 1
    characters = np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", "surrogatepass")
    ranges = []
    for run in engine.finditer(f"(?{flags}){atom}+" if flags else f"{atom}+", characters):
        end = sys.maxunicode if run.end() == count else run.end() - 1
        ranges += [(max(run.start(), low), min(end, high)) for low, high in allowed]
    spelled = "".join(rf"\x{{{low:x}}}-\x{{{high:x}}}" for low, high in ranges if low <= high)
    return f"[{spelled or 'a&&b'}]"
