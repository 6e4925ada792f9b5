"""Keeping the caller's text from becoming control tokens on its way through a template.

Looking for whole control tokens in that text is not enough: templates join strings, delete words
from them and wrap them in brackets, and can so assemble a token from harmless parts. So each
character that could start one is hidden behind a private-use character. Only the template's own
control tokens are then whole in what it writes, and the text between them is restored.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any
from urllib.parse import quote

from pyengine.errors import ModelFileError
from pyengine.text.added import AddedTokens

Part = str | int  # text, or a control token

_PRIVATE_USE = range(0xFA700, 0xFA900)
_TAG = re.compile(r"</?[\w:-]+>|<\|\w+\|>|\[/?[A-Z][A-Z_ ]+\]")
_CLOSING_BRACKET = re.compile(r"[>\]]")
# Templates look these up or build their own control tokens from them, as in `<{{ role }}>`.
_PROTOCOL = {"system", "developer", "user", "assistant", "tool", "role", "content", "function"}


class Quoting:
    """What could serve in a control token, for one vocabulary and template."""

    def __init__(self, controls: AddedTokens, template: str) -> None:
        self.split = controls.split
        names = {each[1:-1] for each in controls.ids if each[0] + each[-1] in ("<>", "[]")}
        self.names = names.union(name.strip("/|") for name in names) - _PROTOCOL - {""}
        # Templates look for tags such as </think> in messages, so those are left whole.
        self.tags = set(_TAG.findall(template)).difference(controls.ids)
        # A control token that starts like a word is hidden only where it is spelled out.
        starts = {each if re.match(r"[\w\s]", each) else each[0] for each in controls.ids}
        self.suspects = re.compile("|".join(map(re.escape, [*self.tags, *starts])) or "(?!)")

    def split_safely(
        self, write: Callable[[Mapping[str, Any]], str], variables: Mapping[str, Any]
    ) -> tuple[str, list[Part]]:
        """What `write` makes of `variables`, and the same cut at its own control tokens.

        The text of the unquoted variables is exact, so it serves unless it forges a token.
        """
        quoted = _Quoted(self, variables)
        if quoted.stand_ins:
            try:
                hidden = write(quoted.variables)
            except (ValueError, ModelFileError):  # the template may need a hidden character
                if quoted.spells_control:
                    raise
                hidden = ""
            text = quoted.restored(hidden)
            parts = [quoted.restored(p) if isinstance(p, str) else p for p in self.split(hidden)]
            if quoted.spells_control or parts != self.split(text):
                with suppress(ValueError, ModelFileError):
                    exact = write(variables)
                    if _tokens(self.split(exact)) == _tokens(parts):  # the template took it out
                        return exact, self.split(exact)
                return text, parts
        text = write(variables)
        return text, self.split(text)


class _Quoted:
    """A copy of a template's variables, with the suspects hidden."""

    def __init__(self, quoting: Quoting, variables: Mapping[str, Any]) -> None:
        self.stand_ins: dict[str, str] = {}  # by the character that each hides
        self.spells_control = False
        self._quoting = quoting
        self._unused = _unused_characters(variables)
        self.variables = {name: self._quote(value) for name, value in variables.items()}

    def restored(self, text: str) -> str:
        for character, stand_in in self.stand_ins.items():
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
        text = self._quoting.suspects.sub(lambda match: self._hide(match[0]), value)
        if text != value and _tokens(self._quoting.split(value)):
            self.spells_control = True
        is_name = _CLOSING_BRACKET.split(text, maxsplit=1)[0] in self._quoting.names
        return self._hide(text) if is_name else text

    def _hide(self, text: str) -> str:
        if text in self._quoting.tags:
            return text
        if text[0] not in self.stand_ins:
            self.stand_ins[text[0]] = next(self._unused)
        return self.stand_ins[text[0]] + text[1:]


def _tokens(parts: list[Part]) -> list[int]:
    return [part for part in parts if isinstance(part, int)]


@lru_cache(256)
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
