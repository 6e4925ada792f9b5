from collections.abc import Sequence

class Merger:
    """Joins pairs in the order of the merges, else of the joined tokens' scores, else of their ids.

    A part of several characters is always in `ids`, as that is at the time.
    """

    def __init__(
        self, ids: dict[str, int], merges: Sequence[str] | None, scores: Sequence[float] | None
    ) -> None: ...
    def parts(self, word: str) -> list[str]:
        """What is left when no two neighbours can be joined. Of equal pairs, the leftmost wins."""
