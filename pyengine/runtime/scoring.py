"""How likely the model finds a given text, or each of a set of labels."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import cast

import numpy as np
from numpy.typing import NDArray

from pyengine.native.graph import Floats
from pyengine.runtime.feed import Feed, named
from pyengine.sampling.continuation import encode_continuation
from pyengine.sampling.logprobs import log_total
from pyengine.text.template import ChatTemplate
from pyengine.text.tokenizer import Tokenizer

Run = Callable[[Sequence[Feed]], None]
Text = str | Sequence[int]
Path = tuple[int, ...]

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
    if isinstance(text, bytes) or not isinstance(text, Sequence | np.ndarray):
        raise TypeError(f"a text must be a str or a list of token ids, not {type(text).__name__}")
    try:
        return list(map(operator.index, cast(Sequence[int], text)))
    except TypeError:
        raise TypeError(f"a text must be a str or a list of token ids, not {text!r:.60}") from None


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


def classify(
    run: Run,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    texts: str | Sequence[str],
    labels: Sequence[str],
    instruction: str | None = None,
    calibrate: bool = True,
) -> dict[str, float] | list[dict[str, float]]:
    """For each text, how likely the answer is each label, given that it is one of them.

    Small models favour some labels whatever the text says. `calibrate` divides that bias out,
    measuring it on a text with no content.
    """
    many = named(texts)
    if not all(isinstance(text, str) for _, text in many):
        raise TypeError("classify takes a str or a list of them")
    if isinstance(labels, str | Mapping) or not all(isinstance(label, str) for label in labels):
        raise TypeError(f"labels must be a list of strings, not {labels!r:.60}")
    if len(labels) < 2 or len(set(labels)) < len(labels) or not all(map(str.strip, labels)):
        raise ValueError(f"labels must be two or more, distinct and not blank: {labels!r:.80}")
    opening = f"{instruction or 'Classify the text.'} The labels are: {', '.join(labels)}."
    spellings = _spellings(tokenizer, labels)
    blank = [("Even a blank text", "N/A")] if calibrate else []
    trees = [
        _LabelTree(_prompt(tokenizer, template, opening, text), spellings, subject)
        for subject, text in blank + many
    ]
    run([feed for tree in trees for feed in tree.feeds()])
    bias = trees.pop(0).logprobs(labels) if calibrate else 0.0
    results = []
    for tree in trees:
        logprobs = tree.logprobs(labels) - bias
        chances = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        results.append(dict(zip(labels, chances.tolist(), strict=True)))
    return results[0] if isinstance(texts, str) else results


def _prompt(tokenizer: Tokenizer, template: ChatTemplate, opening: str, text: str) -> list[int]:
    """The answer is begun for the model, or a small one would start a sentence instead."""
    closing = "Which label fits the text best? Answer with the label only."
    question = f"{opening}\n\nText: {text}\n\n{closing}"
    if template.source is None:
        return tokens_of(tokenizer, f"{question}\nLabel:")
    prompt = template.render(question, template_args={"enable_thinking": False})
    thinking = prompt.reasoning
    skip = f"\n{thinking.closer}\n\n" if thinking and thinking.opened else ""
    return prompt.tokens + tokenizer.encode(f"{skip}Label:", add_special=False)


def _spellings(tokenizer: Tokenizer, labels: Sequence[str]) -> dict[Path, str]:
    """A model may start its answer with a capital, and still mean the label."""
    meanings = {label[0].upper() + label[1:]: label for label in labels}
    meanings |= {label: label for label in labels}
    return {tuple(encode_continuation(tokenizer, f" {text}")): meanings[text] for text in meanings}


class _LabelTree:
    """The labels' tokens as a tree that grows from the prompt, with a probability on each edge."""

    def __init__(self, prompt: list[int], spellings: dict[Path, str], subject: str) -> None:
        self._prompt, self._spellings = prompt, spellings
        self._subject = f"{subject}, with the instruction and labels,"
        self._edges: dict[Path, dict[int, float]] = {}
        for path in spellings:
            for depth, token in enumerate(path):
                self._edges.setdefault(path[:depth], {})[token] = math.nan

    def feeds(self) -> list[Feed]:
        """One for each branch, asking only for the rows that no earlier branch has."""
        feeds = []
        covered: set[Path] = set()
        for path in sorted(self._edges, key=len, reverse=True):
            if new := {path[:depth] for depth in range(len(path) + 1)} - covered:
                covered |= new
                tokens = [*self._prompt, *path]
                feeds.append(Feed(tokens, len(new), self._receiver(path), subject=self._subject))
        return feeds

    def _receiver(self, path: Path) -> Callable[[int, Floats], None]:
        def receive(position: int, rows: Floats) -> None:
            for depth, row in enumerate(rows, position + 1 - len(self._prompt)):
                edges, total = self._edges[path[:depth]], log_total(row)
                edges.update({token: float(row[token]) - total for token in edges})

        return receive

    def logprobs(self, labels: Sequence[str]) -> NDArray[np.float64]:
        totals = dict.fromkeys(labels, -math.inf)
        for path, label in self._spellings.items():
            totals[label] = np.logaddexp(totals[label], self._logprob(path))
        return np.array(list(totals.values()))

    def _logprob(self, path: Path) -> float:
        """Of this spelling, less what goes on into a longer label, as "spam" into "spam call"."""
        reached = sum(self._edges[path[:depth]][token] for depth, token in enumerate(path))
        goes_on = sum(map(math.exp, self._edges.get(path, {}).values()))
        return reached + math.log(max(1 - goes_on, 1e-30))
