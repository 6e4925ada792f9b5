"""Regular expressions of Python and of JSON Schema, restated for llguidance's Rust dialect."""

import re
from collections.abc import Callable

# JSON can write these only as \u escapes, which replies may not use.
UNWRITABLE = r"\x00-\x07\x0b\x0e-\x1f\x7f"

_ATOM = re.compile(
    rf"(?P<set>\[\^?\]?(\\.|[^\]\\])*\]|\\x\w\w|\\u00\w\w|\\[av]|[{UNWRITABLE}])|\\.", re.DOTALL
)
_REGEX_FLAGS = {re.IGNORECASE: "i", re.DOTALL: "s"}


def terminal_of(pattern: re.Pattern[str]) -> str:
    if not isinstance(pattern.pattern, str):
        raise TypeError("schema's regular expression must be compiled from str, not bytes")
    if pattern.flags & re.VERBOSE:
        raise ValueError("schema's regular expression cannot be re.VERBOSE; write it on one line")
    flags = "".join(letter for flag, letter in _REGEX_FLAGS.items() if pattern.flags & flag)
    text = (f"(?{flags})" if flags else "") + _with_sets(pattern.pattern, str)
    return regex(text, "dws" if pattern.flags & re.ASCII else "dw")


def regex(pattern: str, ascii_classes: str = "dw") -> str:
    r"""A Lark terminal. \d and \w are ASCII, as nobody wants a postcode in Tamil digits."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, ascii_classes)}/"


def within_json(pattern: str) -> str:
    """A pattern for a JSON string, less the characters that cannot be written there.

    llguidance matches a lone one to no text at all, and lets `"` and a backslash through any set
    that has every control character, such as [^"].
    """
    return _with_sets(pattern, lambda members: f"[{members}&&[^{UNWRITABLE}]]")


def _with_sets(pattern: str, restate: Callable[[str], str]) -> str:
    def atom(match: re.Match[str]) -> str:
        if not match["set"]:
            return match[0]
        # Within a set, these are operators in Rust and ordinary characters elsewhere.
        rest = re.sub(r"(\\.)|[\[&~]", lambda m: m[1] or f"\\{m[0]}", match[0][1:])
        return restate(match[0][0] + rest)

    return _ATOM.sub(atom, pattern)
