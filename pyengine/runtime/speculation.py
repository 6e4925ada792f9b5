"""Guessing the next few tokens, when checking them in one step is likely to save time.

A guess never decides a token. The sampler chooses from the model's logits as it always does, and
a right guess only means that the logits after it are already there.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle, islice
from typing import Protocol

from pyengine.runtime.runner import MOST_LOGIT_ROWS

MOST_DRAFTED = 7
_LEAST_GAIN = 1.03  # the estimates are rough, so a narrow win is not worth the risk
_LEAST_CHANCE = 0.1


class StepCosts:
    """What a decode step of each number of rows costs on this machine, in one-row steps.

    It learns only from neighbouring steps, which met the same depth and the same load.
    """

    def __init__(self) -> None:
        self.ratios = [1 + 0.15 * (rows - 1) for rows in range(MOST_LOGIT_ROWS + 1)]
        self.one_row_seconds = 0.0
        self._last = (0, 0.0)

    def record(self, rows: int, seconds: float) -> None:
        """`rows` is 0 for a step that was not all decoding."""
        last = self._last
        self._last = (rows, seconds)
        if rows:
            self.one_row_seconds = seconds / self.ratios[rows]
        if rows and last[0] not in (0, rows):
            (few, few_seconds), (many, many_seconds) = sorted([last, self._last])
            surprise = self.ratios[few] * many_seconds / few_seconds / self.ratios[many]
            # One step that the system held up must not put an end to speculation.
            corrected = self.ratios[many] * min(max(surprise, 2 / 3), 3 / 2) ** 0.2
            self.ratios[many] = corrected = max(1.0, corrected)
            # Fewer rows cannot cost more. This corrects an estimate that is too high to be retried.
            self.ratios[:many] = [min(ratio, corrected) for ratio in self.ratios[:many]]


class Drafter(Protocol):
    @property
    def seconds(self) -> float:
        """What it takes to guess one token."""

    def chances(self, tokens: list[int]) -> Sequence[float]:
        """For each token that it could guess next: how likely it is, if those before are right."""

    def draft(self, tokens: list[int], count: int) -> list[int]:
        """Up to `count` guesses. Follows a call of `chances` on the same tokens."""

    def rewind(self, length: int) -> None:
        """The tokens from `length` on may differ from those seen so far."""

    def finish(self, tokens: list[int]) -> None:
        """The sequence has ended."""


class Speculator:
    """Picks the drafter and the draft length that promise the most tokens in a second."""

    def __init__(self, drafters: Sequence[Drafter], costs: StepCosts, *, replays: bool) -> None:
        """`replays`: after a wrong guess the right ones are computed again (recurrent state)."""
        self._drafters = drafters
        self._costs = costs
        self._replays = replays

    def draft(self, tokens: list[int], rows: int, most: int) -> list[int]:
        """At most `most` guesses, to join a step that has `rows` already."""
        ratios = self._costs.ratios
        row_seconds = self._costs.one_row_seconds
        most = min(most, MOST_DRAFTED, MOST_LOGIT_ROWS - rows)
        if not row_seconds:  # no step has been timed yet
            return []
        best = None
        best_count = 0
        best_rate = _LEAST_GAIN * rows / ratios[rows]
        for drafter in self._drafters:
            expected = float(rows)  # tokens that the step will yield
            all_right = 1.0
            for count, chance in enumerate(drafter.chances(tokens)[:most], 1):
                all_right *= chance
                if all_right < _LEAST_CHANCE:
                    break
                expected += all_right
                cost = ratios[rows + count] + count * drafter.seconds / row_seconds
                if self._replays:
                    cost += (1 - all_right) * (ratios[rows + count] - ratios[rows])
                if expected / cost > best_rate:
                    best = drafter
                    best_count = count
                    best_rate = expected / cost
        return best.draft(tokens, best_count) if best else []

    def rewind(self, length: int) -> None:
        """The tokens from `length` on may differ from those seen so far."""
        for drafter in self._drafters:
            drafter.rewind(length)

    def finish(self, tokens: list[int]) -> None:
        for drafter in self._drafters:
            drafter.finish(tokens)


class NgramDrafter:
    """Finds the sequence's last few tokens earlier in it, and guesses what followed them there.

    It learns how far to trust a match of each length from every token, drafted or not.
    """

    seconds = 0.0
    _LEARNING_RATE = 0.08

    def __init__(self, prompt: Sequence[int]) -> None:
        self._chances = [0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9]  # by length of match
        self._text = _as_text(prompt)
        self._matched = 0
        self._source = 0  # where the token that followed the match is

    def chances(self, tokens: list[int]) -> Sequence[float]:
        for symbol in _as_text(tokens[len(self._text) :]):
            self._follow(symbol)
        if not self._matched:
            return ()
        return self._chances[self._matched :] + self._chances[-1:] * MOST_DRAFTED

    def draft(self, tokens: list[int], count: int) -> list[int]:
        # A match that runs into the end of the sequence is a loop.
        return list(islice(cycle(tokens[self._source : self._source + count]), count))

    def rewind(self, length: int) -> None:
        if length < len(self._text):
            self._text = self._text[:length]
            self._matched = 0

    def finish(self, tokens: list[int]) -> None:
        pass

    def _follow(self, symbol: str) -> None:
        chances = self._chances
        matched = self._matched
        longest = len(chances) - 1
        if matched:
            right = self._text[self._source] == symbol
            chances[matched] += self._LEARNING_RATE * (right - chances[matched])
            matched = min(matched + 1, longest) if right else 0
            self._source += 1
        text = self._text = self._text + symbol
        while matched < longest and (start := text.rfind(text[-matched - 1 :], 0, -1)) >= 0:
            matched += 1
            self._source = start + matched
        self._matched = matched


def _as_text(tokens: Sequence[int]) -> str:
    """One character a token, so that `str.rfind` does the searching and no index is needed."""
    return "".join([chr(token & 0xFFFFF) for token in tokens])
