"""Writing a grammar in llguidance's dialect of Lark."""

import itertools
import json
import re
from collections.abc import Callable, Sequence

ANY_TEXT = "/(?s:.*)/"
_MOST_REPEATS = 10_000  # a higher limit is left to the check of the finished value


class Rules:
    """A growing grammar. A terminal is one regular expression, and is much faster than a rule.

    `split` cuts a text at the control tokens that it spells.
    """

    def __init__(self, split: Callable[[str], Sequence[str | int]] = lambda text: [text]) -> None:
        self._split = split
        self._bodies: dict[str, str] = {}
        self._shared: dict[str, str] = {}
        self._numbers = itertools.count()

    def lark(self, start: str) -> str:
        bodies = {"start": start} | self._bodies
        return "\n".join(f"{name}: {body}" for name, body in bodies.items())

    def rule(self, body: str = "", name: str | None = None) -> str:
        """Add a rule and return its name. A recursive one is named first, and filled in later."""
        name = name or f"rule{next(self._numbers)}"
        self._bodies[name] = body
        return name

    def shared(self, body: str) -> str:
        """As `rule`, but the same body is added only once."""
        if body not in self._shared:
            self._shared[body] = self.rule(body)
        return self._shared[body]

    def parametric(self) -> str:
        """A name for a rule that takes a number. It is filled in under that name and `::_`."""
        return f"counted{next(self._numbers)}"

    def terminal(self, body: str) -> str:
        return self.rule(body, f"TERMINAL{next(self._numbers)}")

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

    def value_until(self, text: str, closer: str) -> str:
        """As `until`, but ends at the first match. There a `maxLength` would exhaust the lexer."""
        if self._atoms(closer) != [quoted(closer)]:
            return self.until(text, closer)
        name = f"lazy{next(self._numbers)}"
        self.rule(f"{text} {quoted(closer)}", f"{name}[lazy]")
        return name

    def _atoms(self, text: str) -> list[str]:
        return [quoted(p) if isinstance(p, str) else f"<[{p}]>" for p in self._split(text)]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def repeated(body: str, least: int, most: int | None) -> str:
    if most == 0:
        return ""
    limit = "" if most is None or most > _MOST_REPEATS else most
    return f"({body}){{{max(least, 0)},{limit}}}"


def without(text: str) -> str:
    return f"~({ANY_TEXT} {quoted(text)} {ANY_TEXT})"


def not_starting_with(text: str) -> str:
    return rf"~(/[\s\x1c-\x1f]*/ {quoted(text)} {ANY_TEXT})"


def all_of(expressions: list[str]) -> str:
    """A terminal's body for the texts that match all these regular expressions."""
    return f"({' & '.join(f'/{expression}/' for expression in expressions)})"


def either(*options: str) -> str:
    return f"({' | '.join(options)})"


def refusal(message: str) -> ValueError:
    """llguidance's complaint on one line, without its listing of the grammar written here."""
    cause = re.split(r"\n +\d+ \| ", message)[0].split("failed to compile JSON schema: ")[-1]
    return ValueError(f"the schema or tool cannot be enforced: {' '.join(cause.split()):.400}")
