"""Keeping the caller's text from becoming control tokens on its way through a template.

Looking for whole control tokens in that text is not enough: templates join strings, delete words
from them and wrap them in brackets, and can so assemble a token from harmless parts. Instead, a
mark follows every character that could serve in one. Control tokens are then found in the
rendered text, where only the template's own are intact, and the marks are taken out again.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any

# Rare ideographs: printable, so repr() keeps them, and neither white space nor cased.
_MARKS = range(0x20000, 0x2A6D0)
_TAG = re.compile(r"</?\w+>")


class Quoting:
    """The marking of one call's `values`, for a template and its tokenizer's control tokens."""

    def __init__(self, controls: Collection[str], template: str, values: object) -> None:
        self._controls = controls
        self._mark = _unused_mark(template + _as_json(values))
        self._tags, self._suspects = _tags_and_suspects(tuple(controls), template)

    def quote(self, value: Any) -> Any:
        """A copy of JSON-like data with every string marked, keys included."""
        if isinstance(value, str):
            if f"<{value}>" in self._controls:
                value += self._mark
            return self._suspects.sub(self._marked, value)
        if isinstance(value, Mapping):
            return {self.quote(key): self.quote(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(item) for item in value]
        return value

    def unquote(self, text: str) -> str:
        return text.replace(self._mark, "").replace(_escaped(self._mark), "")

    def _marked(self, match: re.Match[str]) -> str:
        found = match[0]
        return found if found in self._tags else found[0] + self._mark + found[1:]


@lru_cache(8)
def _tags_and_suspects(
    controls: tuple[str, ...], template: str
) -> tuple[set[str], re.Pattern[str]]:
    # Templates look for tags such as </think> in messages, so those are left whole.
    tags = set(_TAG.findall(template)).difference(controls)
    # A control token that starts like a word is broken only where it is spelled out.
    starts = {c if c[0].isalnum() or c[0].isspace() else c[0] for c in controls}
    return tags, re.compile("|".join(map(re.escape, [*tags, *starts, "|"])))


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"messages, tools and template_args hold JSON data, not {value!r:.60}")


def _as_json(values: object) -> str:
    try:
        return json.dumps(values, default=_plain, ensure_ascii=False)
    except RecursionError:
        raise ValueError("messages, tools or template_args are nested too deeply") from None


@lru_cache(8)
def _escaped(mark: str) -> str:
    """A mark as `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(mark)[1:-1]


def _unused_mark(text: str) -> str:
    if text.isascii() and "\\ud8" not in text:
        return chr(_MARKS[0])
    escapes = re.findall(r"\\ud8\w\w\\+ud\w\w\w", text)
    used = {*text, *(escape.replace("\\\\", "\\") for escape in escapes)}
    for mark in map(chr, _MARKS):
        if mark not in used and _escaped(mark) not in used:
            return mark
    raise ValueError("the conversation holds every rare ideograph, and one is needed to quote it")
