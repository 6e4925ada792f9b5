"""Whether the model can read an input: it must fit the context, and hold only known tokens."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TypeAlias

from pyengine.arguments import checked_token_id
from pyengine.errors import ContextOverflowError
from pyengine.runtime.info import ModelInfo
from pyengine.runtime.insets import Inset
from pyengine.text import Tokenizer

TextOrTokens: TypeAlias = str | Iterable[int]
THE_INPUT = "The input"

_COUNTED_EXACTLY = 50_000  # tokens beyond twice the context, which take a moment to count
_SLICE = 16_384  # characters


def token_ids(source: Iterable[int], advice: str = "") -> list[int]:
    if not isinstance(source, bytes | bytearray):
        with suppress(TypeError):
            return list(map(operator.index, source))
    raise TypeError(f"Expected a str or token ids, not {source!r:.60}.{advice}")


class Rendered(list[int]):
    """The ids of a chat, together with what stands in place of its pictures' tokens."""

    def __init__(self, tokens: Iterable[int], insets: Sequence[Inset]) -> None:
        super().__init__(tokens)
        self.insets = insets


def insets_of(source: object) -> Sequence[Inset]:
    return source.insets if isinstance(source, Rendered) else ()


class Inputs:
    """Checks the inputs of one model, on the caller's thread."""

    def __init__(self, info: ModelInfo, tokenizer: Tokenizer) -> None:
        self.info = info
        self.tokenizer = tokenizer

    def prompt_tokens(self, source: TextOrTokens) -> list[int]:
        if isinstance(source, str):
            self.refuse_far_too_long([source])
            return self.tokenizer.encode(source)
        return token_ids(source, " Messages go to chat, and a list of prompts to generate_batch.")

    def check(self, tokens: Sequence[int], subject: str = THE_INPUT, advice: str = "") -> None:
        if len(tokens) > self.info.context_length:
            raise self.overflow(f"{subject} has {len(tokens)} tokens", advice)
        for token in (min(tokens, default=0), max(tokens, default=0)):
            checked_token_id(token, self.info.vocabulary_size)

    def refuse_far_too_long(self, parts: Iterable[object], subject: str = THE_INPUT) -> None:
        """Raise if the strings among `parts` are huge, without tokenizing all of them."""
        texts = [part for part in parts if isinstance(part, str)]
        most = 2 * self.info.context_length + _COUNTED_EXACTLY
        if sum(map(len, texts)) <= most:
            return
        count = 0
        for text in texts:
            for start in range(0, len(text), _SLICE):
                count += len(self.tokenizer.encode(text[start : start + _SLICE], add_special=False))
                if count > most:
                    raise self.overflow(f"{subject} has more than {most} tokens")

    def overflow(self, problem: str, advice: str = "") -> ContextOverflowError:
        if self.info.context_length < self.info.max_context_length:
            advice += f", or load with a context_length of up to {self.info.max_context_length}"
        return ContextOverflowError(
            f"{problem}; the context holds {self.info.context_length}. Shorten it{advice}."
        )
