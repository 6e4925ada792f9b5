"""The tools of one chat: what the model is shown, and what it may call."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from pyengine.errors import ModelFileError
from pyengine.text.messages import Conversation, Message, Messages
from pyengine.text.prompt import Prompt
from pyengine.text.rewriting import (
    TAGGED_RESULT,
    with_alternating_turns,
    with_results_as_text,
    with_system_as_text,
)
from pyengine.text.template import ChatTemplate
from pyengine.text.tools import history
from pyengine.text.tools.calls import CallParser
from pyengine.text.tools.definitions import Tool, define
from pyengine.text.tools.generic import GENERIC_RESULT, with_generic_form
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
        """A model that was not trained on tools repeats calls, and a payment cannot be undone."""
        knows_tools = bool(self.tools) and support_of(self._template).definitions
        return CallParser(self.syntax, self.callable, keeps_repeats=knows_tools)

    def render(
        self,
        messages: Messages,
        *,
        template_args: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> Prompt:
        """As `ChatTemplate.render`, but no definition, call or result can be left out."""
        render = partial(
            self._template.render,
            template_args=template_args,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
        )
        conversation = Conversation.of(messages)
        if not self.tools and not any(map(_involves_tools, conversation)):
            return render(conversation)

        support = support_of(self._template)
        stand_ins = {}
        turns = history.with_results_matched(conversation)
        if self.tools and not support.definitions:
            turns = with_generic_form(turns, self.tools)
        if not support.calls:
            stand_ins = {os.urandom(16).hex(): marker for marker in support.syntax.markers}
            turns = [history.with_calls_as_text(turn, support.syntax, stand_ins) for turn in turns]
        elif support.syntax.short_ids:
            turns = history.with_short_ids(turns)
        if not support.results:
            form = TAGGED_RESULT if support.definitions else GENERIC_RESULT
            turns = with_results_as_text(turns, form)
        if support.definitions and not support.system:
            # Mistral's templates join it to the user's last turn, but forget it after a result.
            turns = with_system_as_text(turns, turn=-1)
        if not (self.tools and support.definitions):
            return render(Conversation(turns), stand_ins=stand_ins)

        if not any(turn["role"] == "user" for turn in turns):
            turns = with_alternating_turns(turns)  # Mistral lists the tools beside a user's turn
        render = partial(render, Conversation(turns), stand_ins=stand_ins)
        try:
            return render(tools=[tool.as_dict() for tool in self.tools])
        except (ValueError, ModelFileError):  # a template may fail on a schema it did not foresee
            return render(tools=[history.with_schema_as_text(t).as_dict() for t in self.tools])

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


def _involves_tools(message: Message) -> bool:
    return message["role"] == "tool" or "tool_calls" in message
