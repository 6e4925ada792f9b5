"""How likely the model finds a given text."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from pyengine.native.graph import Floats
from pyengine.runtime.calls.inputs import token_ids
from pyengine.runtime.feed import Feed
from pyengine.sampling.logprobs import log_total
from pyengine.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Feed]], None]
Text = str | Sequence[int]

_REFERENCE_BYTES = 32 << 20  # of the other model's log-probabilities, held at one time


@dataclass(frozen=True)
class Score:
    """The natural log-probability of each of `tokens`, given all that came before it."""

    tokens: list[int]
    logprobs: list[float]
    kl: float | None = None  # the mean of KL(against || this model) over those positions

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
    run: Run,
    tokenizer: Tokenizer,
    text: Text,
    context: Text | None = None,
    against: tuple[Run, Tokenizer] | None = None,
) -> Score:
    """Only a few rows of logits exist at a time, however long the text is."""
    tokens, start = _joined(tokenizer, context, text)
    if start >= len(tokens):
        raise ValueError("there is nothing to score: a token needs at least one other before it")
    logprobs: list[float] = []

    def receive(position: int, rows: Floats) -> None:
        for row, token in zip(rows, tokens[position + 1 :], strict=False):
            logprobs.append(float(row[token]) - log_total(row))

    run([Feed(tokens[-1:], 0, receive)])  # only checks the one token that is not fed
    if against is None:
        run([Feed(tokens[:-1], len(tokens) - start, receive, cache=context is not None)])
        return Score(tokens[start:], logprobs)
    other_run, other = against
    shared = min(tokenizer.size, other.size)
    if any(t >= shared or tokenizer.token_bytes(t) != other.token_bytes(t) for t in set(tokens)):
        raise ValueError("the model to score against has another vocabulary")
    kl = _mean_divergence(run, other_run, tokens[:-1], start - 1, shared, receive)
    return Score(tokens[start:], logprobs, kl)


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
    run: Run,
    other_run: Run,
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
        other_run([Feed(prefix, len(prefix) - start, keep)])
        run([Feed(prefix, len(prefix) - start, compare)])
    return max(0.0, float(np.mean(divergences)))
