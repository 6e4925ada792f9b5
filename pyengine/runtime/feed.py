"""Running given tokens through the model, for their logits or hidden rows."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from pyengine.errors import ModelFileError
from pyengine.native import Segment, all_finite
from pyengine.native.graph import Floats
from pyengine.runtime.calls.blocking import BlockingCall, Work
from pyengine.runtime.calls.budget import ChargedRequest
from pyengine.runtime.calls.gateway import Gateway
from pyengine.runtime.calls.inputs import THE_INPUT, Inputs, TextOrTokens, insets_of
from pyengine.runtime.insets import Inset
from pyengine.runtime.request import Output
from pyengine.runtime.state import State

T = TypeVar("T")
R = TypeVar("R")
NOT_FINITE = "The model's outputs are not finite: its weights are damaged, so fetch it again."


class Feed(NamedTuple):
    """Asks for the outputs of the last `wanted` tokens.

    `receive(position, rows)` gets them in order, a few at a time, on the engine thread. `rows[i]`
    is the output at `tokens[position + i]`, and is valid only during the call. An encoder
    gives those of its first `wanted` tokens, all at once.
    """

    tokens: Sequence[int]
    wanted: int
    receive: Callable[[int, Floats], None]
    output: Output = "logits"
    cache: bool = True
    subject: str = THE_INPUT  # what an error calls the tokens
    insets: Sequence[Inset] = ()
    token_types: Sequence[int] = ()


# A text's feeds, which may be made lazily, and what gives its result once they are computed.
Task: TypeAlias = tuple[Iterable[Feed], Callable[[], R]]


class Feeder:
    """Runs the feeds of one call. Only `cancel` is for other threads."""

    def __init__(self, gateway: Gateway, inputs: Inputs) -> None:
        self.inputs = inputs
        self.tokens_fed = 0
        self._gateway = gateway
        self._cancelled = threading.Event()
        self._batch: BlockingCall | None = None

    def run(self, feeds: Iterable[Feed]) -> None:
        """Compute the feeds, which are drawn a window at a time, and wait for them all."""
        self._new_batch().run((map(self._request, feeds), lambda: None))

    def run_each(
        self, texts: Iterable[T], prepare: Callable[[T], Task[R]], *, any_length: bool = False
    ) -> list[R]:
        """A result for each text, as `BlockingCall.run_each` gives them.

        With `any_length`, huge texts are for `prepare` to refuse or to cut.
        """

        def work(text: T) -> Work[R]:
            if not any_length:
                self.inputs.refuse_far_too_long([text])
            feeds, finish = prepare(text)
            return map(self._request, feeds), finish

        return self._new_batch().run_each(texts, work)

    def cancel(self) -> None:
        self._cancelled.set()
        if batch := self._batch:
            batch.cancel()

    def logits(self, source: TextOrTokens) -> Floats:
        tokens = self.inputs.prompt_tokens(source)
        self.inputs.check(tokens)
        logits = np.empty((len(tokens), self.inputs.info.vocabulary_size), np.float32)

        def receive(position: int, rows: Floats) -> None:
            logits[position : position + len(rows)] = rows

        self.run([Feed(tokens, len(tokens), receive, cache=False, insets=insets_of(source))])
        return logits

    def _new_batch(self) -> BlockingCall:
        self._batch = BlockingCall(self._gateway, self._cancelled)
        return self._batch

    def _request(self, feed: Feed) -> FeedRequest:
        self.inputs.check(feed.tokens, feed.subject)
        self.tokens_fed += len(feed.tokens)
        request = FeedRequest(feed)
        request.charge(self._gateway.budget.ledger)
        return request


class FeedRequest(ChargedRequest):
    def __init__(self, feed: Feed) -> None:
        super().__init__(feed.tokens, len(feed.tokens) - feed.wanted, feed.cache)
        self.output = feed.output
        self.insets = feed.insets
        self.token_types = feed.token_types
        self.complete = feed.wanted == 0
        self._receive = feed.receive

    def receive(self, state: State, segment: Segment, rows: Floats) -> None:
        if not all_finite(rows):
            raise ModelFileError(NOT_FINITE)
        self._receive(self.next_wanted, rows)
        self.next_wanted += len(rows)
        self.complete = self.next_wanted == len(self.tokens)
