"""Cutting text into the words within which tokens are joined, and how those words are spelled."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from pyengine.errors import UnsupportedModelError

Step = dict[str, Any]  # a normalizer or pre-tokenizer, as tokenizer.json writes it

SPACE = "▁"
_ADD_SPACE = {"type": "Prepend", "prepend": SPACE}

# Byte-level vocabularies spell a printable Latin-1 byte as itself, and the rest from U+0100 on.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
LETTER_TO_BYTE = {0x100 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TO_LETTER = {byte: letter for letter, byte in LETTER_TO_BYTE.items()}
BYTE_LETTERS = "".join(chr(_BYTE_TO_LETTER.get(byte, byte)) for byte in range(256))


@dataclass(frozen=True)
class Splitting:
    """A normalizer and a pre-tokenizer, as the `tokenizers` package runs them."""

    normalizer: Step | None = None
    pre_tokenizer: Step | None = None

    def words(self, text: str) -> list[str]:
        """The words of `text`, spelled as tokens are."""
        return self.cut(self.normalized(text))

    def normalized(self, text: str) -> str:
        if not self.normalizer:
            return text
        return str(self._first[0].normalize_str(text))

    def cut(self, text: str, *, first: bool = True) -> list[str]:
        """The words of normalized text. `first`: no token precedes it."""
        if not self.pre_tokenizer:
            return [text]
        _, pre_tokenizer = self._first if first else self._later
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    @cached_property
    def byte_level(self) -> bool:
        """Whether tokens spell bytes. Otherwise they spell characters, with ▁ for a space."""
        return "ByteLevel" in self._step_names()

    @cached_property
    def adds_space(self) -> bool:
        """Whether a text is given a leading space, which decoding takes off again."""
        return "".join(self.words("a")).startswith(SPACE)

    @cached_property
    def _first(self) -> tuple[Any, Any]:
        return self._build(json.dumps(self.pre_tokenizer))

    @cached_property
    def _later(self) -> tuple[Any, Any]:
        scheme = '"prepend_scheme": "{}"'.format
        return self._build(json.dumps(self.pre_tokenizer).replace(scheme("first"), scheme("never")))

    def _step_names(self) -> list[str]:
        steps = [*flattened(self.normalizer), *flattened(self.pre_tokenizer)]
        return [str(step.get("type")) for step in steps]

    def _build(self, pre_tokenizer: str) -> tuple[Any, Any]:
        import tokenizers

        description = {
            "normalizer": self.normalizer,
            "pre_tokenizer": json.loads(pre_tokenizer),
            "model": {"type": "BPE", "vocab": {}, "merges": []},
        }
        try:
            pipeline = tokenizers.Tokenizer.from_str(json.dumps(description))
        except Exception as error:  # the package raises nothing narrower
            raise UnsupportedModelError(
                f"tokenizers {tokenizers.__version__} cannot run the tokenizer's steps "
                f"({', '.join(self._step_names())}): {error}"
            ) from error
        return pipeline.normalizer, pipeline.pre_tokenizer


def flattened(step: Step | None) -> Iterator[Step]:
    """A step, and those within it if it is a sequence."""
    if step:
        yield step
        for key in "normalizers", "pretokenizers", "processors":
            for inner in step.get(key, ()):
                yield from flattened(inner)


def replacing(pattern: str, content: str) -> Step:
    return {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}


def sentencepiece_splitting(*before: Step, add_space: bool) -> Splitting:
    """SentencePiece's own way: a space is added even to text that starts with one."""
    prefix = [_ADD_SPACE] if add_space else []
    steps = [*before, *prefix, replacing(" ", SPACE)]
    return Splitting({"type": "Sequence", "normalizers": steps})
