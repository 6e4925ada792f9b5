"""Running given tokens through the model, for their logits or hidden rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from pyengine.errors import ModelFileError
from pyengine.native import Segment, all_finite
from pyengine.native.graph import Floats
from pyengine.runtime.request import Output, Request
from pyengine.runtime.state import State

T = TypeVar("T")
THE_INPUT = "The input"


class Feed(NamedTuple):
    """Asks for the outputs of the last `wanted` tokens.

    `receive(position, rows)` gets them in order, a few at a time, on the engine thread. `rows[i]`
    is the output at `tokens[position + i]`, and is valid only during the call.
    """

    tokens: Sequence[int]
    wanted: int
    receive: Callable[[int, Floats], None]
    output: Output = "logits"
    cache: bool = True
    subject: str = THE_INPUT  # what an error calls the tokens


def named(texts: str | Sequence[T]) -> list[tuple[str, str | T]]:
    """A lone text or each of a list, with what an error calls it."""
    if isinstance(texts, str):
        return [(THE_INPUT, texts)]
    return [(f"texts[{index}]", text) for index, text in enumerate(texts)]


class FeedRequest(Request):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed.tokens, len(feed.tokens) - feed.wanted, feed.cache)
        self.output = feed.output
        self.complete = feed.wanted == 0
        self._receive = feed.receive

    def receive(self, state: State, segment: Segment, rows: Floats) -> None:
        if not all_finite(rows):
            raise ModelFileError(
                "The model's outputs are not finite: its weights are damaged, so fetch it again."
            )
        self._receive(self.next_wanted, rows)
        self.next_wanted += len(rows)
        self.complete = self.next_wanted == len(self.tokens)
