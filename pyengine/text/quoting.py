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


class Suspects:
    """What could serve in a control token, for one template and its tokenizer's `controls`."""

    def __init__(self, controls: Collection[str], template: str) -> None:
        self.template = template
        # What makes a control token of a template's own bracket, as in `<{{ key }}>`.
        names = {_before_bracket(c[1:]) for c in controls if c[0] + c[-1] in ("<>", "[]")}
        self.names = names | {name.removeprefix("/") for name in names}
        # Templates look for tags such as </think> in messages, so those are left whole.
        self.tags = set(_TAG.findall(template)).difference(controls)
        # A control token that starts like a word is broken only where it is spelled out.
        starts = {c if c[0].isalnum() or c[0].isspace() else c[0] for c in controls}
        self.pattern = re.compile("|".join(map(re.escape, [*self.tags, *starts, "|"])))


class Quoting:
    """One call's `values`, as `quoted`: a copy with every string marked, keys included."""

    def __init__(self, suspects: Suspects, values: Mapping[str, Any]) -> None:
        self._suspects, self._values = suspects, values
        self.mark = ""  # chosen when first needed, which for most chats is never
        try:
            self.quoted = {name: self._quote(value) for name, value in values.items()}
        except RecursionError:
            raise ValueError("messages, tools or template_args are nested too deeply") from None

    def unquote(self, text: str) -> str:
        return text.replace(self.mark, "").replace(_escaped(self.mark), "") if self.mark else text

    def _quote(self, value: Any) -> Any:
        if isinstance(value, str):
            if (name := _before_bracket(value)) in self._suspects.names:
                value = name + self._needed_mark() + value[len(name) :]
            return self._suspects.pattern.sub(self._marked, value)
        if value is None or isinstance(value, (int, float)):
            return value
        if isinstance(value, (list, tuple)):
            return [self._quote(item) for item in value]
        return {self._quote(key): self._quote(item) for key, item in _plain(value).items()}

    def _marked(self, match: re.Match[str]) -> str:
        found = match[0]
        return found if found in self._suspects.tags else found[0] + self._needed_mark() + found[1:]

    def _needed_mark(self) -> str:
        if not self.mark:
            texts = json.dumps(self._values, default=_plain, ensure_ascii=False)
            self.mark = _unused_mark(self._suspects.template + texts)
        return self.mark


def _before_bracket(text: str) -> str:
    return text.partition(">")[0].partition("]")[0]


def _plain(value: object) -> dict[Any, Any]:
    if isinstance(value, (dict, Mapping)):  # the first is much the quicker test
        return dict(value)
    raise TypeError(f"messages, tools and template_args hold JSON data, not {value!r:.60}")


@lru_cache(8)
def _escaped(mark: str) -> str:
    """A mark as `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(mark)[1:-1]


def _unused_mark(text: str) -> str:
    if chr(_MARKS[0]) not in text and "\\ud8" not in text:
        return chr(_MARKS[0])
    escapes = re.findall(r"\\ud8\w\w\\+ud\w\w\w", text)
    used = {*text, *(escape.replace("\\\\", "\\") for escape in escapes)}
    for mark in map(chr, _MARKS):
        if mark not in used and _escaped(mark) not in used:
            return mark
    raise ValueError("the conversation holds every rare ideograph, and one is needed to quote it")
