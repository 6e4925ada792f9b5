"""A rendered chat, and what it says about the reply to come."""

from collections.abc import Sequence
from typing import NamedTuple


class Reasoning(NamedTuple):
    """How a thinking model marks its reasoning."""

    opener: str
    closer: str
    opened: bool = False  # the prompt leaves the block open, so the reply starts as reasoning

    @property
    def tokens(self) -> tuple[str, str]:
        """The markers' spellings as tokens: Gemma 4's opener is a token and then a word."""
        return self.opener.removesuffix("thought"), self.closer


class Prompt(NamedTuple):
    """A conversation as the model reads it."""

    tokens: list[int]
    text: str
    boundaries: list[int]  # how many tokens there are up to the end of each finished turn
    reasoning: Reasoning | None  # None for a model that does not think aloud, or is done thinking
    started: str = ""  # the text of the assistant's message that the reply continues
    parts: Sequence[str | int] = ()  # the control tokens, and the text between them
