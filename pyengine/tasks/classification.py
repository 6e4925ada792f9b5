"""How likely the model finds each of a set of labels for a text."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pyengine.native.graph import Floats
from pyengine.runtime.feed import Feed, named
from pyengine.sampling.continuation import encode_continuation
from pyengine.sampling.logprobs import log_total
from pyengine.tasks.scoring import Run, tokens_of
from pyengine.text.template import ChatTemplate
from pyengine.text.tokenizer import Tokenizer

Path = tuple[int, ...]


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
