"""Writing a grammar in llguidance's dialect of Lark."""

import re

from pyengine.sampling.schemas import quoted
from pyengine.text.tokenizer import Tokenizer

ANY_TEXT = "/(?s:.*)/"


class Rules:
    """A growing grammar. A terminal is one regular expression, and is much faster than a rule."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._split = tokenizer.controls.split
        self._bodies: dict[str, str] = {}

    def lark(self, start: str) -> str:
        bodies = {"start": start} | self._bodies
        return "\n".join(f"{name}: {body}" for name, body in bodies.items())

    def rule(self, body: str = "", name: str | None = None) -> str:
        """Add a rule and return its name. A recursive one is named first, and filled in later."""
        name = name or f"rule{len(self._bodies)}"
        self._bodies[name] = body
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, f"TERMINAL{len(self._bodies)}")

    def literal(self, text: str) -> str:
        """Exactly this text, in which the spelling of a control token means that token."""
        return " ".join(self._atoms(text))

    def until(self, text: str, closer: str) -> str:
        """What matches the terminal `text` and does not hold `closer`, and then `closer`."""
        body = f"({text} & {without(closer)})"
        first, *rest = self._atoms(closer)
        if first.startswith("<["):
            return " ".join([self.terminal(body), first, *rest])
        # The lexer is greedy and never backs up, so it must find the closer by itself.
        return " ".join([self.terminal(f"{body} {first}"), *rest])

    def _atoms(self, text: str) -> list[str]:
        return [quoted(p) if isinstance(p, str) else f"<[{p}]>" for p in self._split(text)]


def without(text: str) -> str:
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def not_starting_with(text: str) -> str:
    return rf"~(/[\s\x1c-\x1f]*/ {quoted(text)} {ANY_TEXT})"


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


def refusal(message: str) -> ValueError:
    """llguidance's complaint on one line, without its listing of the grammar written here."""
    cause = re.split(r"\n +\d+ \| ", message)[0].split("failed to compile JSON schema: ")[-1]
    if "coerce_one_of" in cause:  # a setting of llguidance's, which the caller cannot reach
        cause = "the branches of a oneOf may overlap; use anyOf"
    return ValueError(f"the schema or tool cannot be enforced: {' '.join(cause.split()):.400}")
