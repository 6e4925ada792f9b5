"""The errors that pyengine raises, beside Python's own ValueError, TypeError and OSError."""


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
