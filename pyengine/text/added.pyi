from collections.abc import Container, Mapping

from pyengine.text.vocabulary import Vocabulary

class AddedTokens:
    """Matches leftmost, then longest. Gemma has thousands, too many for one regular expression."""

    ids: dict[str, int]

    def __init__(
        self,
        vocabulary: Vocabulary,
        spellings: Mapping[int, str],
        single_words: Container[int] = (),
    ) -> None: ...
    def split(self, text: str) -> list[str | int]:
        """The added tokens in `text`, and the stretches of text between them."""
