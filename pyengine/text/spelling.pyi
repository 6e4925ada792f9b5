from collections.abc import Iterable
from typing import SupportsIndex

class Speller:
    """Reads each token's bytes off its spelling, so there is no table to build or keep."""

    def __init__(self, tokens: list[str], kinds: bytes, byte_level: bool) -> None: ...
    def checked(self, token: SupportsIndex) -> int:
        """An id as an int. Raises ValueError if the vocabulary has no such token."""
    def joined(self, ids: Iterable[SupportsIndex], special: bool) -> bytes:
        """The bytes of `ids`. Tokens that stand for no text are spelled out only if `special`."""
