"""Turning a reply's tokens into text as they arrive.

Each stage has `push`, which returns what is now certain, and `finish`, which returns the rest.
"""

import codecs
from collections.abc import Iterable
from typing import NamedTuple

from pyengine.text.prompt import Prompt, Reasoning
from pyengine.text.tokenizer import Tokenizer


class Piece(NamedTuple):
    """A part of a reply. Either field may be empty."""

    reasoning: str
    text: str


class StopStrings:
    """Passes text on up to the earliest stop string, holding back what may be the start of one.

    The result does not depend on where tokens end, so `finish` too may find a stop string.
    """

    def __init__(self, stops: str | Iterable[str]) -> None:
        self._stops = [stops] if isinstance(stops, str) else list(stops)
        if "" in self._stops:
            raise ValueError("a stop string must not be empty")
        self._held = ""
        self.stopped = False
        self.after = ""  # what followed the stop string

    def push(self, text: str) -> str:
        text = self._held + text
        unsure = min((_partial_match(text, stop) for stop in self._stops), default=len(text))
        return self._release(text, unsure)

    def finish(self) -> str:
        return self._release(self._held, len(self._held))

    def _release(self, text: str, unsure: int) -> str:
        """A match counts once no longer stop string can still begin before it."""
        if self.stopped:
            return ""
        found = [(at, stop) for stop in self._stops if 0 <= (at := text.find(stop)) <= unsure]
        if not found:
            self._held = text[unsure:]
            return text[:unsure]
        start, stop = min(found)
        self.stopped = True
        self.after = text[start + len(stop) :]
        self._held = ""
        return text[:start]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest end of `text` that `stop` starts with begins; else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)


class ReasoningSplitter:
    """Parts the block of reasoning that a reply starts with from the answer after it.

    The markers, and the white space on either side of them, belong to neither.
    """

    def __init__(self, markers: Reasoning, *, continues: bool = False) -> None:
        """`continues`: the reply goes on from words that the caller gave."""
        self._opener = markers.opener
        self._closer = StopStrings(markers.closer)
        self._undecided = not markers.opened
        self._held = ""  # a possible opener, or white space that may be the reasoning's last
        self._after_marker = markers.opened and not continues
        self.thinking = markers.opened

    def push(self, text: str) -> Piece:
        if self._undecided:
            text = self._held + text
            self._held = ""
            start = text.lstrip()
            if start.startswith(self._opener):
                text = start.removeprefix(self._opener)
                self.thinking = self._after_marker = True
            elif self._opener.startswith(start):
                self._held = text
                return Piece("", "")
            self._undecided = False
        if not self.thinking:
            return Piece("", self._trimmed(text))
        reasoning = self._reasoning(self._closer.push(text))
        if not self._closer.stopped:
            return Piece(reasoning, "")
        self.thinking = False
        self._after_marker = True
        return Piece(reasoning, self._trimmed(self._closer.after))

    def finish(self) -> Piece:
        if self._undecided:
            return Piece("", self._held)
        return Piece(self._reasoning(self._closer.finish()) if self.thinking else "", "")

    def _trimmed(self, text: str) -> str:
        if self._after_marker:
            text = text.lstrip()
            self._after_marker = not text
        return text

    def _reasoning(self, text: str) -> str:
        text = self._held + self._trimmed(text)
        certain = text.rstrip()
        self._held = text[len(certain) :]
        return certain


class ReplyText:
    """The text of one reply: decoded, parted into reasoning and answer, and cut at a stop string.

    Without a chat `prompt` the reply continues raw text. Stop strings apply to the answer alone.
    `keep` holds the spellings of control tokens that must show, such as a tool call's markers.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Prompt | None = None,
        *,
        stop: str | Iterable[str] = (),
        keep: Iterable[str] = (),
    ) -> None:
        markers = prompt.reasoning if prompt else None
        stops = [stop] if isinstance(stop, str) else list(stop)
        # A stop string can match a control token only if that token shows.
        parts = (part for each in stops for part in tokenizer.controls.split(each))
        self.awaited = {part for part in parts if isinstance(part, int)}
        spellings = [tokenizer.vocabulary.tokens[token] for token in self.awaited]
        shown = [*keep, *spellings, *(markers.tokens if markers else ())]
        self._tokenizer = tokenizer
        self._shown = set(map(tokenizer.token_id, shown))
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")  # gives whole characters
        continues = prompt is None or bool(prompt.started)
        self._splitter = ReasoningSplitter(markers, continues=continues) if markers else None
        self._stops = StopStrings(stops)
        # The space that SentencePiece puts before a message's first word is not part of it.
        self._drop_space = not continues and tokenizer.vocabulary.splitting.adds_space

    @property
    def stopped(self) -> bool:
        """Whether a stop string has appeared. `finish` may be the one to find it."""
        return self._stops.stopped

    @property
    def thinking(self) -> bool:
        """Whether the reply is inside its block of reasoning."""
        return self._splitter is not None and self._splitter.thinking

    def push(self, token: int) -> Piece:
        tokenizer = self._tokenizer
        # A model may have more rows than its tokenizer has tokens.
        if token >= tokenizer.size or (tokenizer.is_control(token) and token not in self._shown):
            return Piece("", "")
        return self._pass_on(self._utf8.decode(tokenizer.token_bytes(token)))

    def finish(self) -> Piece:
        last = self._pass_on(self._utf8.decode(b"", final=True))
        reasoning, text = self._splitter.finish() if self._splitter else ("", "")
        text = self._stops.push(text) + self._stops.finish()
        return Piece(last.reasoning + reasoning, last.text + text)

    def _pass_on(self, text: str) -> Piece:
        if self._drop_space and text:
            text = text.removeprefix(" ")
            self._drop_space = False
        reasoning, text = self._splitter.push(text) if self._splitter else ("", text)
        return Piece(reasoning, self._stops.push(text))
