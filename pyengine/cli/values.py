"""Turning what was typed, piped or saved in a file into values."""

import json
import os
import re
from argparse import Action, ArgumentError, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

MAX_CHARACTERS = 2**22


def read_text(name: str) -> str:
    """A UTF-8 file, or standard input for "-", without a BOM and with Unix line ends."""
    label = "standard input" if name == "-" else name
    source = 0 if name == "-" else Path(name).expanduser()
    try:
        with open(source, encoding="utf-8-sig", closefd=name != "-") as file:
            text = file.read(MAX_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise ValueError(f"{label} is not UTF-8 text ({error.reason}); save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{label} has NUL bytes, as UTF-16 and binary files do; save it as UTF-8")
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"{label} is longer than the limit of {MAX_CHARACTERS:,} characters")
    return text


def names_a_file(words: str) -> bool:
    # Path.is_file would raise for a text that is longer than a file's name can be.
    return os.path.isfile(words.removeprefix("@"))  # noqa: PTH113


def json_value(text: str) -> Any:
    """JSON, or @FILE for a file of it."""
    try:
        return json.loads(read_text(text[1:]) if text.startswith("@") else text)
    except json.JSONDecodeError as error:
        if text.startswith("@"):
            raise ValueError(f"{text[1:]} is not JSON: {error}") from None
        advice = f"to read the file, write @{text}" if names_a_file(text) else error
        raise ValueError(f"expected JSON or @FILE: {advice}") from None


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def key(text: str) -> str:
    """Without the BOM and carriage return that `$(cat FILE)` keeps, and no client would send."""
    return text.removeprefix("\ufeff").strip()


def token(text: str) -> int | str:
    return int(text) if text.isdecimal() else text


def adapter(text: str) -> str | tuple[str, float]:
    scaled = re.fullmatch(r"(.+):(-?\d*\.?\d+)", text)
    return (scaled[1], float(scaled[2])) if scaled else text


def as_help(sentence: str) -> str:
    """In lower case, as argparse's own help is, unless it starts with a name such as F16."""
    return sentence[0].lower() + sentence[1:] if re.match(r"[A-Z][a-z ]", sentence) else sentence


def explained(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """`parse` as a flag's type. Left alone, argparse would drop the reason for a failure."""

    def parse_flag(text: str) -> Any:
        try:
            return parse(text)
        except (OSError, TypeError, ValueError) as error:
            raise ArgumentTypeError(str(error)) from None

    return parse_flag


class Once(Action):
    """For a flag whose values one might expect to add up. argparse would keep only the last."""

    def __call__(
        self, parser: ArgumentParser, args: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if getattr(args, self.dest) is not None:
            raise ArgumentError(self, "may be given only once")
        setattr(args, self.dest, value)
