"""Reading the probability of every label from a few rows of logits after one prompt."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from pyengine.native.graph import Floats
from pyengine.runtime.calls.inputs import THE_INPUT
from pyengine.runtime.feed import Feed, Task
from pyengine.sampling.continuation import encode_continuation
from pyengine.sampling.logprobs import log_total
from pyengine.text.tokenizer import Tokenizer

Path = tuple[int, ...]
Logprobs = NDArray[np.float64]

_SUBJECT = f"{THE_INPUT}, with the instruction and labels,"


class LabelTree:
    """The labels' tokens as a tree. A branch ends at the token that leaves only one label."""

    def __init__(self, tokenizer: Tokenizer, labels: Sequence[str]) -> None:
        self._labels = labels
        self._label_of = _shortened(_spellings(tokenizer, labels))
        self._children: dict[Path, set[int]] = {}
        for path in self._label_of:
            for depth, token in enumerate(path):
                self._children.setdefault(path[:depth], set()).add(token)
        self._branches = list(self._covering_branches())

    def task(self, prompt: list[int]) -> Task[Logprobs]:
        """The feeds that score the tree after a prompt, and then each label's log-probability."""
        edges: dict[Path, float] = {}  # of a path's last token, given those before it

        def receiver(branch: Path) -> Callable[[int, Floats], None]:
            def receive(position: int, rows: Floats) -> None:
                for depth, row in enumerate(rows, position + 1 - len(prompt)):
                    node = branch[:depth]
                    total = log_total(row)
                    for token in self._children[node]:
                        edges[*node, token] = float(row[token]) - total

            return receive

        feeds = (
            Feed([*prompt, *branch], rows, receiver(branch), subject=_SUBJECT)
            for branch, rows in self._branches
        )
        return feeds, lambda: self._logprobs(edges)

    def _covering_branches(self) -> Iterator[tuple[Path, int]]:
        """Each branch to feed, and how many of its last rows no earlier branch gives."""
        covered: set[Path] = set()
        for node in sorted(self._children, key=len, reverse=True):
            if new := {node[:depth] for depth in range(len(node) + 1)} - covered:
                covered |= new
                yield node, len(new)

    def _logprobs(self, edges: dict[Path, float]) -> Logprobs:
        totals = dict.fromkeys(self._labels, -math.inf)
        for path, label in self._label_of.items():
            reached = sum(edges[path[: depth + 1]] for depth in range(len(path)))
            # What goes on into a longer label, as "spam" into "spam call", counts only there.
            goes_on = sum(math.exp(edges[*path, token]) for token in self._children.get(path, ()))
            ends_here = math.log(max(1 - goes_on, 1e-30))
            totals[label] = np.logaddexp(totals[label], reached + ends_here)
        return np.array(list(totals.values()))


def _spellings(tokenizer: Tokenizer, labels: Sequence[str]) -> dict[Path, str]:
    """A model may start its answer with a capital, and still mean the label."""
    meanings = {label[0].upper() + label[1:]: label for label in labels}
    meanings |= {label: label for label in labels}
    return {tuple(encode_continuation(tokenizer, f" {text}")): meanings[text] for text in meanings}


def _shortened(spellings: dict[Path, str]) -> dict[Path, str]:
    """Each spelling up to the first token that no other label shares. The rest decides nothing."""
    labels_under: defaultdict[Path, set[str]] = defaultdict(set)
    for path, label in spellings.items():
        for start in _starts(path):
            labels_under[start].add(label)
    return {
        next((start for start in _starts(path) if len(labels_under[start]) == 1), path): label
        for path, label in spellings.items()
    }


def _starts(path: Path) -> list[Path]:
    return [path[:length] for length in range(1, len(path) + 1)]
