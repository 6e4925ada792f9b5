"""Keeping the caller's text from becoming control tokens on its way through a template.

Looking for whole control tokens in that text is not enough: templates join strings, delete words
from them and wrap them in brackets, and can so assemble a token from harmless parts. Instead, a
mark follows every character that could serve in one. Control tokens are then found in the
rendered text, where only the template's own are intact, and the marks are taken out again.
"""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib import parse

# Rare ideographs: printable, so repr() keeps them, and neither white space nor cased.
_MARKS = range(0x20000, 0x2A6D0)
# A character as JSON, `ascii`, a URL or bytes spell it, and with its backslashes escaped again.
_ENCODED = re.compile(
    r"(\\{1,16})(?:ud8\w\w\1ud\w{3}|U0002\w{4}|xf0(?:\1x\w\w){3})|%F0(?:%\w\w){3}", re.ASCII
)
_TAG = re.compile(r"</?[\w:-]+>|\[/?[A-Z][A-Z_ ]+\]")
MAX_NESTING = 200
_TOO_DEEP = f"messages, tools or template_args are nested too deeply; the limit is {MAX_NESTING}"


cdef class Suspects:
    cdef object template, pattern
    cdef set names, tags

    def __init__(self, controls, template):
        self.template = template
        # What makes a control token of a template's own bracket, as in `<{{ key }}>`.
        names = {_before_bracket(c[1:]) for c in controls if c[0] + c[-1] in ("<>", "[]")}
        self.names = names | {name.removeprefix("/") for name in names}
        # Templates look for tags such as </think> in messages, so those are left whole.
        self.tags = set(_TAG.findall(template)).difference(controls)
        # A control token that starts like a word is broken only where it is spelled out.
        starts = {c if c[0].isalnum() or c[0].isspace() else c[0] for c in controls}
        self.pattern = re.compile("|".join(map(re.escape, [*self.tags, *starts, "|"])))


cdef class Quoting:
    cdef Suspects suspects
    cdef object values
    cdef dict known  # most strings are the same few keys and roles
    cdef readonly str mark
    cdef readonly dict quoted

    def __init__(self, Suspects suspects not None, values):
        self.suspects, self.values, self.known = suspects, values, {}
        self.mark = ""  # chosen when first needed, which for most chats is never
        self.quoted = {name: self.quote(value, 0) for name, value in values.items()}

    def unquote(self, text):
        if not self.mark:
            return text
        text = text.replace(self.mark, "")
        return _ENCODED.sub(self.unless_mark, text) if _may_be_encoded(text) else text

    def unless_mark(self, match):
        return "" if _bare(match[0]) in _spellings(self.mark) else match[0]

    cdef quote(self, value, int depth):
        if isinstance(value, str):
            if value not in self.known:
                self.known[value] = self.quote_text(value)
            return self.known[value]
        if value is None or isinstance(value, (int, float)):
            return value
        depth += 1
        if depth > MAX_NESTING:
            raise ValueError(_TOO_DEEP)
        if isinstance(value, (list, tuple)):
            return [self.quote(item, depth) for item in value]
        pairs = _plain(value).items()
        return {self.quote(key, depth): self.quote(item, depth) for key, item in pairs}

    cdef quote_text(self, text):
        if (name := _before_bracket(text)) in self.suspects.names:
            text = name + self.needed_mark() + text[len(name):]
        return self.suspects.pattern.sub(self.marked, text)

    def marked(self, match):
        found = match[0]
        return found if found in self.suspects.tags else found[0] + self.needed_mark() + found[1:]

    cdef str needed_mark(self):
        if not self.mark:
            try:
                texts = json.dumps(self.values, default=_plain, ensure_ascii=False)
            except RecursionError:  # in a value that `quote` has yet to reach
                raise ValueError(_TOO_DEEP) from None
            self.mark = _unused_mark(self.suspects.template + texts)
        return self.mark


cdef _before_bracket(text):
    if ">" in text or "]" in text:
        return text.partition(">")[0].partition("]")[0]
    return text


cpdef dict _plain(value):
    if isinstance(value, dict) or isinstance(value, Mapping):  # the first is much the quicker test
        return dict(value)
    raise TypeError(f"messages, tools and template_args hold JSON data, not {value!r:.60}")


cdef bint _may_be_encoded(str text) except -1:
    """Far quicker than a search for `_ENCODED`."""
    return "\\ud8" in text or "\\U0002" in text or "\\xf0" in text or "%F0" in text


cdef _bare(spelling):
    return spelling.replace("\\", "")


@lru_cache(8)
def _spellings(mark):
    literals = json.dumps(mark), ascii(mark), str(mark.encode()).removeprefix("b")
    return frozenset([mark, parse.quote(mark), *[_bare(each[1:-1]) for each in literals]])


def _unused_mark(text):
    if chr(_MARKS[0]) not in text and not _may_be_encoded(text):
        return chr(_MARKS[0])
    encoded = _ENCODED.finditer(re.sub(r"\\+", r"\\", text))
    used = {*text, *[_bare(match[0]) for match in encoded]}
    for mark in map(chr, _MARKS):
        if used.isdisjoint(_spellings(mark)):
            return mark
    raise ValueError("the conversation holds every rare ideograph, and one is needed to quote it")
