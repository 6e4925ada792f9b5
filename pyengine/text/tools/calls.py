"""Taking tool calls out of a reply's text, as it streams."""

import json
from collections.abc import Sequence

from pyengine.text.streaming import StopStrings
from pyengine.text.tools.definitions import Tool, ToolCall
from pyengine.text.tools.syntaxes import Syntax


class CallParser:
    """Passes text on until a call starts, and holds the rest. `finish` fills `calls`."""

    def __init__(self, syntax: Syntax, tools: Sequence[Tool], *, keeps_repeats: bool) -> None:
        self.calls: list[ToolCall] = []
        self._syntax = syntax
        self._keeps_repeats = keeps_repeats
        self._tools = {tool.name: tool for tool in tools}
        self._trigger = StopStrings(syntax.trigger)
        self._at_start = True
        self._space = ""  # white space is dropped if a call follows it
        self._held: list[str] = []

    def push(self, text: str) -> str:
        """The part of the reply's text that is now known to be no call."""
        if not self._tools or not text:
            return text
        at_start = self._at_start
        self._at_start = False
        unmarked = self._syntax.unmarked
        if self._held or (at_start and unmarked and text.startswith(unmarked)):
            self._held.append(text)
            return ""
        text = self._space + self._trigger.push(text)
        if self._trigger.stopped:
            self._held = [self._syntax.trigger, self._trigger.after]
        certain = text.rstrip()
        self._space = text[len(certain) :]
        return certain

    def finish(self) -> str:
        """The remaining text, which includes a call that was cut off if none is whole."""
        held = "".join(self._held)
        if held:
            from pyengine.text.tools.call_reader import CallReader

            calls = CallReader(held, self._syntax, self._tools).calls()
            self.calls = calls if self._keeps_repeats else _distinct(calls)
        return "" if self.calls else self._space + self._trigger.finish() + held


def _distinct(calls: list[ToolCall]) -> list[ToolCall]:
    by_content = {(call.name, json.dumps(call.arguments, sort_keys=True)): call for call in calls}
    return list(by_content.values())
