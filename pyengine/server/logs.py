"""Keeping clients from flooding the log."""

import logging

_MOST_WARNINGS = 100


class OnceEach(logging.Filter):
    """Lets a warning through only the first time, and only so many different ones."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno != logging.WARNING:
            return True
        message = record.getMessage()
        if message in self._seen or len(self._seen) == _MOST_WARNINGS:
            return False
        self._seen.add(message)
        return True
