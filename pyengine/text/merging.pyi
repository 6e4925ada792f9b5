from collections.abc import Callable, Sequence

class Index:
    """The position of each of `strings`, or of those whose byte in `wanted` is set.

    Of two alike the last counts, unless `keep_first`.
    """

    def __init__(
        self, strings: Sequence[str], wanted: bytes | None = None, *, keep_first: bool = False
    ) -> None: ...
    def __contains__(self, string: str) -> bool: ...
    def get(self, string: str) -> int | None: ...
    def discard(self, string: str) -> None: ...

class Merger:
    """Joins pairs in the order of the merges, else of the joined tokens' scores, else of their ids.

    A part of several characters is always in `ids`, as that is at the time.
    """

    def __init__(
        self,
        ids: Index,
        merges: Sequence[str] | None,
        scores: Sequence[float] | None,
        byte_tokens: list[int | None],
        add_unknown: Callable[[list[int], str], None],
    ) -> None: ...
    def tokens(self, word: str) -> list[int]:
        """What is left when no two neighbours can be joined. Of equal pairs, the leftmost wins."""
    def add_missing(self, tokens: list[int], part: str) -> None:
        """Append a part that is no token: as its bytes' tokens, or else through `add_unknown`."""
