"""The tools of one chat: what the model is shown, and what it may call."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pyengine.text.messages import Conversation, Messages
from pyengine.text.prompt import Prompt
from pyengine.text.template import ChatTemplate
from pyengine.text.tools import history
from pyengine.text.tools.calls import CallParser
from pyengine.text.tools.definitions import Tool, define
from pyengine.text.tools.support import support_of
from pyengine.text.tools.syntaxes import HERMES, Syntax


class ToolUse:
    """Every chat goes through one, because even without tools its history may hold calls."""

    def __init__(
        self,
        template: ChatTemplate,
        tools: Sequence[Mapping[str, Any] | Callable[..., Any]] = (),
        choice: str | Mapping[str, Any] = "auto",
        parallel: bool = True,
    ) -> None:
        self._template = template
        self.tools = [define(tool) for tool in tools]
        names = [tool.name for tool in self.tools]
        if repeated := [name for name in set(names) if names.count(name) > 1]:
            raise ValueError(f"tools: {repeated[0]} is defined twice")
        self.syntax: Syntax = support_of(template).syntax if self.tools else HERMES
        self.callable = self._chosen(choice)
        self.required = choice not in ("auto", "none")
        self.parallel = parallel and choice in ("auto", "required")

    @property
    def markers(self) -> tuple[str, ...]:
        """Control tokens that must stay in the reply's text for the parser to see."""
        return self.syntax.markers if self.callable else ()

    def parser(self) -> CallParser:
        return CallParser(self.syntax, self.callable)

    def render(
        self,
        messages: Messages,
        *,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        """As `ChatTemplate.render`, but no definition, call or result can be left out."""
        turns = [dict(message) for message in Conversation.of(messages)]
        history.refuse_older_calls(turns)
        definitions, stand_ins = None, {}
        if self.tools or any(turn["role"] == "tool" or "tool_calls" in turn for turn in turns):
            support = support_of(self._template)
            turns = history.with_results_matched(turns)
            if not support.calls:
                stand_ins = {os.urandom(16).hex(): marker for marker in support.syntax.markers}
                turns = [history.with_calls_as_text(t, support.syntax, stand_ins) for t in turns]
            elif support.syntax.short_ids:
                turns = history.with_short_ids(turns)
            if not support.results:
                turns = history.with_results_as_text(turns)
            if support.definitions:
                definitions = [tool.as_dict() for tool in self.tools] or None
                turns = turns if support.system else history.with_system_as_text(turns)
            elif self.tools:
                turns = history.with_definitions(turns, self.tools, support.system)
        return self._template.render(
            Conversation(turns),
            tools=definitions,
            template_args=template_args,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            stand_ins=stand_ins,
        )

    def _chosen(self, choice: str | Mapping[str, Any]) -> list[Tool]:
        if choice in ("auto", "required", "none"):
            return [] if choice == "none" else self.tools
        named = choice.get("function", choice) if isinstance(choice, Mapping) else choice
        name = named.get("name") if isinstance(named, Mapping) else named
        if chosen := [tool for tool in self.tools if tool.name == name]:
            return chosen
        raise ValueError(
            f"tool_choice must be 'auto', 'none', 'required' or name one of the tools "
            f"({', '.join(tool.name for tool in self.tools)}), not {choice!r:.80}"
        )
