"""One judged answer, and the counts that a list of them makes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple


class Mark(NamedTuple):
    """`rows` names each row of the table that the case belongs to, and whether it counts there."""

    case: str
    answer: Any
    rows: dict[str, bool]


def table(marks: Sequence[Mark]) -> str:
    cases = Counter(row for mark in marks for row in mark.rows)
    counted = Counter(row for mark in marks for row, counts in mark.rows.items() if counts)
    return "\n".join(f"| {row} | {cases[row]} | {counted[row]} |" for row in cases)
