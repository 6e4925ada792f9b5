from collections.abc import Iterable
from typing import SupportsIndex

from pyengine.text.vocabulary import Vocabulary

class Speller:
    """Reads a token's bytes off its spelling when first asked, so loading builds no table."""

    def __init__(self, vocabulary: Vocabulary, respelled: dict[int, str]) -> None:
        """`respelled` tokens show as the normalized text that they stand for, spaces and all."""
    def checked(self, token: SupportsIndex) -> int:
        """An id as an int. Raises ValueError if the vocabulary has no such token."""
    def spelled(self, token: SupportsIndex) -> bytes:
        """The bytes that a token stands for, or a control token's spelling."""
    def joined(self, ids: Iterable[SupportsIndex], special: bool, padded_to: int = 0) -> bytes:
        """The bytes of `ids`. Tokens that stand for no text are spelled out only if `special`."""
