"""How likely the model finds a given text."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from pyengine.arguments import check_count
from pyengine.native.graph import Floats
from pyengine.runtime.calls.inputs import token_ids
from pyengine.runtime.feed import Feed, Feeder
from pyengine.sampling.logprobs import Logprob, log_total, token_logprob
from pyengine.sampling.options import MOST_ALTERNATIVES
from pyengine.text.tokenizer import Tokenizer

Text = str | Sequence[int]

_REFERENCE_BYTES = 32 << 20  # of the other model's log-probabilities, held at one time


@dataclass(frozen=True)
class Score:
    """The natural log-probability of each of `tokens`, given all that came before it."""

    tokens: list[int]
    logprobs: list[float]
    kl: float | None = None  # the mean of KL(against || this model) over those positions
    entries: list[Logprob] | None = None  # with the likeliest tokens, if they were asked for

    @property
    def perplexity(self) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(-np.mean(self.logprobs)))


def tokens_of(tokenizer: Tokenizer, text: Text, *, add_special: bool = True) -> list[int]:
    """Ids are taken as they are. In a string, the spelling of a control token is only text."""
    if isinstance(text, str):
        return tokenizer.encode(text, add_special=add_special, parse_special=False)
    return token_ids(text)


def score(
    feeder: Feeder,
    text: Text,
    context: Text | None = None,
    against: Feeder | None = None,
    alternatives: int | None = None,
) -> Score:
    """Only a few rows of logits exist at a time, however long the text is."""
    check_count("alternatives", alternatives, MOST_ALTERNATIVES, least=0)
    tokenizer = feeder.inputs.tokenizer
    feeder.inputs.refuse_far_too_long([context, text])
    tokens, start = _joined(tokenizer, context, text)
    if start >= len(tokens):
        raise ValueError("there is nothing to score: a token needs at least one other before it")
    entries: list[Logprob] = []

    def token_bytes(token: int) -> bytes:
        return tokenizer.token_bytes(token) if token < tokenizer.size else b""

    def receive(position: int, rows: Floats) -> None:
        for row, token in zip(rows, tokens[position + 1 :], strict=False):
            entries.append(token_logprob(row, token, alternatives or 0, token_bytes))

    feeder.run([Feed(tokens[-1:], 0, receive)])  # only checks the one token that is not fed
    kl = None
    if against is None:
        feeder.run([Feed(tokens[:-1], len(tokens) - start, receive, cache=context is not None)])
    else:
        size = _shared_size(tokenizer, against.inputs.tokenizer, tokens)
        kl = _mean_divergence(feeder, against, tokens[:-1], start - 1, size, receive)
    logprobs = [entry.logprob for entry in entries]
    return Score(tokens[start:], logprobs, kl, None if alternatives is None else entries)


def _shared_size(ours: Tokenizer, theirs: Tokenizer, tokens: list[int]) -> int:
    size = min(ours.size, theirs.size)
    for token in set(tokens):
        if token >= size or ours.token_bytes(token) != theirs.token_bytes(token):
            raise ValueError("the model to score against has another vocabulary")
    return size


def _joined(tokenizer: Tokenizer, context: Text | None, text: Text) -> tuple[list[int], int]:
    """All the tokens, and where those to be scored start."""
    if context is None:
        return tokens_of(tokenizer, text), 1
    before = tokens_of(tokenizer, context)
    if isinstance(context, str) and isinstance(text, str):
        # Tokenized as one, as the model would meet them. A token across the join is scored.
        tokens = tokens_of(tokenizer, context + text)
        return tokens, max(1, sum(takewhile(bool, map(operator.eq, before, tokens))))
    return before + tokens_of(tokenizer, text, add_special=not before), max(1, len(before))


def _mean_divergence(
    feeder: Feeder,
    against: Feeder,
    tokens: list[int],
    first: int,
    size: int,
    also: Callable[[int, Floats], None],
) -> float:
    """The models take turns on a stretch of tokens, each going on from its prefix cache."""
    stretch = max(1, _REFERENCE_BYTES // (4 * size))
    reference = np.empty((min(stretch, len(tokens) - first), size), np.float32)
    divergences: list[float] = []

    def keep(position: int, rows: Floats) -> None:
        for index, row in enumerate(rows[:, :size], position - first):
            reference[index % stretch] = row - log_total(row)

    def compare(position: int, rows: Floats) -> None:
        also(position, rows)
        for index, row in enumerate(rows[:, :size], position - first):
            expected = reference[index % stretch]
            gaps = expected - (row - log_total(row))
            divergences.append(float((np.exp(expected) * gaps).sum()))

    for start in range(first, len(tokens), stretch):
        prefix = tokens[: start + stretch]
        against.run([Feed(prefix, len(prefix) - start, keep)])
        feeder.run([Feed(prefix, len(prefix) - start, compare)])
    return max(0.0, float(np.mean(divergences)))
