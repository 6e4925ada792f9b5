"""Running given tokens through the model, for their logits or hidden rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from pyengine.errors import ModelFileError
from pyengine.native import Segment, all_finite
from pyengine.native.graph import Floats
from pyengine.runtime.calls.admission import Calls
from pyengine.runtime.calls.inputs import THE_INPUT, Inputs, TextOrTokens
from pyengine.runtime.request import Output, Request
from pyengine.runtime.state import State

T = TypeVar("T")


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


class Feeder:
    """Runs the feeds of one call."""

    def __init__(self, calls: Calls, inputs: Inputs) -> None:
        self._calls = calls
        self._inputs = inputs

    def run(self, feeds: Sequence[Feed]) -> None:
        """Compute the feeds together, and wait for them all."""
        for feed in feeds:
            self._inputs.check(feed.tokens, feed.subject)
        self._calls.run([FeedRequest(feed) for feed in feeds])

    def logits(self, source: TextOrTokens) -> Floats:
        tokens = self._inputs.prompt_tokens(source)
        self._inputs.check(tokens)
        logits = np.empty((len(tokens), self._inputs.info.vocabulary_size), np.float32)

        def receive(position: int, rows: Floats) -> None:
            logits[position : position + len(rows)] = rows

        self.run([Feed(tokens, len(tokens), receive, cache=False)])
        return logits

    def checked_texts(self, texts: str | Iterable[T]) -> str | list[T]:
        """One text, or a list of several, none of which is far too long."""
        if isinstance(texts, Mapping):
            raise TypeError("Expected a str or a list of texts, not a dict.")
        checked = texts if isinstance(texts, str) else list(texts)
        for subject, text in named(checked):
            self._inputs.refuse_far_too_long([text], subject)
        return checked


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
