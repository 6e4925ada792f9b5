"""Fitting any history to a chat template, with no text lost.

Templates refuse some orders of messages, and pass over others in silence. Clients resend their
history, so either would spoil a chat for good. A history goes to the template as it is if that
works, and else in the least changed form that does. The forms are in `rewriting.py`.
"""

import logging
import re
from collections.abc import Callable, Iterator
from itertools import pairwise

from pyengine.errors import ModelFileError
from pyengine.text.messages import Message
from pyengine.text.rewriting import LAST_RESORT, REWRITES, History

logger = logging.getLogger(__name__)

Write = Callable[[History], str]

_FIRST_LABEL = 7305918264_00000000  # digits, which no escaping or change of case alters
_LABELS = re.compile(r"7305918264\d{8}")
_MOST_SHAPES = 1024


class Fitter:
    """Fits histories to one template, and remembers the shapes of those that it wrote in full."""

    def __init__(self) -> None:
        self._complete_shapes: set[frozenset[tuple[str, str]]] = set()
        self._has_warned = False

    def written(self, history: History, write: Write) -> str:
        """The text of the first form that `write` takes whole."""
        errors: list[Exception] = []
        for form in _forms(history):
            try:
                text = write(form)
                self._check_complete(form, text, write)
                return text
            except (ValueError, ModelFileError) as error:
                errors.append(error)
        raise errors[0]  # which is about the messages as the caller knows them

    def _check_complete(self, history: History, text: str, write: Write) -> None:
        """Templates rightly edit text, so a missing message is looked for again by a label."""
        shape = frozenset(pairwise(["", *map(_kind, history), ""]))
        if shape in self._complete_shapes and _spells_all(text, history):
            return
        labels = (str(number) for number in range(_FIRST_LABEL, 2 * _FIRST_LABEL))
        labelled = [_labelled(message, labels) for message in history]
        seen = set(_LABELS.findall(_attempt(write, labelled)))
        # One message stands for all of its kind and place, or this would take quadratic time.
        tried = set()
        for index, message in enumerate(labelled):
            calls = message.get("tool_calls", [])
            own = _LABELS.findall(str(calls) if calls else message["content"])
            place = _kind(history[index - 1]), _kind(message)
            if seen.issuperset(own):
                if calls and message["content"].strip() and message["content"] not in seen:
                    self._warn_of_text_beside_calls()
            elif place not in tried:
                tried.add(place)
                # The template may also encode or shorten it. Then it still changes the text.
                changed = [*history[:index], message, *history[index + 1 :]]
                if calls or _attempt(write, changed) == text:
                    raise ValueError(
                        f"the chat template has no place for messages[{index}], with the role "
                        f"{message['role']!r}; move its text into another message"
                    )
        if len(self._complete_shapes) < _MOST_SHAPES:
            self._complete_shapes.add(shape)

    def _warn_of_text_beside_calls(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("the chat template leaves out an assistant's text beside its tool calls")


def _forms(history: History) -> Iterator[History]:
    """The history as it is, after each one rewrite, and after ever more of them together."""

    def candidates() -> Iterator[History]:
        yield history
        yield from (rewrite(history) for rewrite in REWRITES)
        form = history
        for rewrite in *REWRITES, LAST_RESORT:
            form = rewrite(form)
            yield form

    tried: list[History] = []
    for form in candidates():
        if form not in tried:
            tried.append(form)
            yield form


def _kind(message: Message) -> str:
    calls = min(len(message.get("tool_calls", ())), 2)
    return f"{message['role']}, {calls} calls, text: {bool(message['content'].strip())}"


def _spells_all(text: str, history: History) -> bool:
    position = 0
    for message in history:
        if "tool_calls" not in message:
            position = text.find(message["content"].strip(), position)
            if position < 0:
                return False
    return True


def _labelled(message: Message, labels: Iterator[str]) -> Message:
    labelled = dict(message)
    if message["content"].strip():
        labelled["content"] = next(labels)
    if "tool_calls" in message:
        labelled["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": {"x": next(labels)}}}
            for call in message["tool_calls"]
        ]
    return labelled


def _attempt(write: Write, history: History) -> str:
    """A template may insist on certain words, and so refuse a label."""
    try:
        return write(history)
    except (ValueError, ModelFileError):
        return ""
