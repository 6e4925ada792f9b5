"""The forms that `schema=` takes: each becomes a grammar and a way to parse the reply."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Grammar:
    """A context-free grammar for `schema=`, in llguidance's Lark syntax or llama.cpp's GBNF."""

    text: str
