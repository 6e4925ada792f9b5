"""The errors that pyengine raises, beside Python's own ValueError, TypeError and OSError."""

from collections.abc import Collection, Mapping


class Error(Exception):
    """The base of every error that is particular to pyengine."""


class ModelFileError(Error):
    """A model's files are incomplete, damaged, inconsistent or no model at all."""


class UnsupportedModelError(Error):
    """A sound model that needs something which pyengine does not have."""


class ContextOverflowError(Error):
    """More tokens than the model's context holds."""


class InvalidReplyError(Error, ValueError):
    """A finished reply, or a tool call in it, failed a check of its schema."""

    text: str = ""  # what the model wrote


def hint_for(name: str, known: Collection[str], elsewhere: Mapping[str, str]) -> str:
    """What to tell someone who gave an unknown keyword.

    Each key of `elsewhere` lists keywords of other libraries, with spaces between them.
    """
    from difflib import get_close_matches

    for names, advice in elsewhere.items():
        if name in names.split():
            return advice
    if close := get_close_matches(name, known, n=1):
        return f"did you mean {close[0]!r}?"
    return f"there are {', '.join(known)}"
