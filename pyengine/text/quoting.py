"""Keeping the caller's text from becoming control tokens on its way through a template.

Looking for whole control tokens in that text is not enough: templates join strings, delete words
from them and wrap them in brackets, and can so assemble a token from harmless parts. So each
character that could start one is hidden behind a private-use character. Only the template's own
control tokens are then whole in what it writes, and the text between them is restored.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any
from urllib.parse import quote

_PRIVATE_USE = range(0xFA700, 0xFA900)
_TAG = re.compile(r"</?[\w:-]+>|<\|\w+\|>|\[/?[A-Z][A-Z_ ]+\]")
_UP_TO_BRACKET = re.compile(r"[^>\]]*")
# Templates look these up or build their own control tokens from them, as in `<{{ role }}>`.
_PROTOCOL = {"system", "developer", "user", "assistant", "tool", "role", "content", "function"}


class Suspects:
    """What could serve in a control token, for one vocabulary and template."""

    def __init__(self, controls: Collection[str], template: str) -> None:
        names = {each[1:-1] for each in controls if each[0] + each[-1] in ("<>", "[]")}
        self.names = names.union(name.strip("/|") for name in names) - _PROTOCOL - {""}
        # Templates look for tags such as </think> in messages, so those are left whole.
        self.tags = set(_TAG.findall(template)).difference(controls)
        # A control token that starts like a word is hidden only where it is spelled out.
        starts = {each if each[0].isalnum() or each[0].isspace() else each[0] for each in controls}
        self.pattern = re.compile("|".join(map(re.escape, [*self.tags, *starts])) or "(?!)")


class Quoting:
    """`quoted` is a copy of `variables` with the suspects hidden, if `hidden` has any."""

    def __init__(self, suspects: Suspects, variables: Mapping[str, Any]) -> None:
        self.hidden: dict[str, str] = {}  # the stand-in of each character
        self._suspects = suspects
        self._stand_ins = _unused_characters(variables)
        self.quoted = {name: self._quote(value) for name, value in variables.items()}

    def unquote(self, text: str) -> str:
        for character, stand_in in self.hidden.items():
            for hidden, shown in zip(_encodings(stand_in), _encodings(character), strict=True):
                text = text.replace(hidden, shown)
        return text

    def _quote(self, value: Any) -> Any:
        if isinstance(value, list):
            return list(map(self._quote, value))
        if isinstance(value, dict):
            return {self._quote(key): self._quote(item) for key, item in value.items()}
        if not isinstance(value, str):
            return value
        if _UP_TO_BRACKET.findall(value[:256])[0] in self._suspects.names:
            value = self._hide(value)
        return self._suspects.pattern.sub(lambda match: self._hide(match[0]), value)

    def _hide(self, text: str) -> str:
        if text in self._suspects.tags:
            return text
        if text[0] not in self.hidden:
            self.hidden[text[0]] = next(self._stand_ins)
        return self.hidden[text[0]] + text[1:]


def _encodings(character: str) -> list[str]:
    """As itself, in JSON within JSON, in JSON, in a literal, in bytes and in a URL."""
    in_json = json.dumps(character)[1:-1]
    literals = ascii(character)[1:-1], str(character.encode())[2:-1]
    return [character, json.dumps(in_json)[1:-1], in_json, *literals, quote(character)]


def _unused_characters(variables: Mapping[str, Any]) -> Iterator[str]:
    text = json.dumps(variables, ensure_ascii=False)
    for character in map(chr, _PRIVATE_USE):
        if not any(encoded in text for encoded in _encodings(character)):
            yield character
    raise ValueError("the conversation holds too many private-use characters to be quoted")
