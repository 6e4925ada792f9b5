"""The grammar of a whole reply: reasoning, then an answer or calls."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from pyengine.sampling.call_grammar import calls_rule
from pyengine.sampling.lark import ANY_TEXT, Rules, either, not_starting_with, without
from pyengine.sampling.schemas import form_of
from pyengine.text.prompt import Reasoning
from pyengine.text.tokenizer import Tokenizer
from pyengine.text.tools import Tool, ToolCall, ToolUse


class ReplyGrammar(NamedTuple):
    """What a reply may be. `parse` and `check_call` raise InvalidReplyError for the rest."""

    text: str  # for llguidance's LLMatcher
    parse: Callable[[str], Any]  # the value of a finished answer; None without a schema
    check_call: Callable[[ToolCall], None]
    one_value: bool  # whether the answer can only be a choice or a pattern's match
    call_opener: str  # empty if no tool may be called


def compile_reply(
    tokenizer: Tokenizer, schema: Any, tools: ToolUse | None, reasoning: Reasoning | None
) -> ReplyGrammar:
    """Raises ValueError for a schema that is not sound."""
    form = None if schema is None else form_of(schema)
    rules = Rules(tokenizer.controls.split)
    start = _reply_rule(rules, form is not None, tools, reasoning)
    grammars = [{"lark_grammar": rules.lark(start)}]
    if form is not None:
        grammars.append({"name": "answer", "lark_grammar": form.lark})
    call_opener = tools.syntax.trigger if tools and tools.callable else ""
    return ReplyGrammar(
        text=json.dumps({"grammars": grammars}),
        parse=form.parse if form else lambda text: None,
        check_call=partial(_check_call, tools.callable if tools else []),
        one_value=isinstance(schema, re.Pattern | list | tuple) and not call_opener,
        call_opener=call_opener,
    )


def _check_call(tools: list[Tool], call: ToolCall) -> None:
    tool = next(tool for tool in tools if tool.name == call.name)
    tool.schema.check(call.arguments, f"the call of {call.name}")


def _reply_rule(
    rules: Rules, typed: bool, tools: ToolUse | None, reasoning: Reasoning | None
) -> str:
    """Free reasoning if the model thinks aloud, then an answer or calls."""
    answer = "@answer" if tools is None else _answer_or_calls(rules, typed, tools, reasoning)
    if reasoning is None:
        return answer
    thought = rf"{rules.until(ANY_TEXT, reasoning.closer)} /\n{{1,2}}/?"
    if reasoning.opened:
        return f"{thought} {answer}"
    return f"({rules.literal(reasoning.opener)} {thought})? {answer}"


def _answer_or_calls(rules: Rules, typed: bool, tools: ToolUse, reasoning: Reasoning | None) -> str:
    syntax = tools.syntax
    # Free text must not look like anything else to those who read the reply.
    starts = [syntax.unmarked, reasoning.opener if reasoning else ""]
    text = " & ".join([ANY_TEXT, *map(not_starting_with, filter(None, starts))])
    options = []
    if not tools.required:
        options.append(
            "@answer" if typed else rules.terminal(f"{text} & {without(syntax.trigger)}")
        )
    if tools.callable:
        calls = calls_rule(rules, tools)
        at_once = typed or tools.required
        opener = rules.literal(syntax.trigger) if at_once else rules.until(text, syntax.trigger)
        options.append(f"{opener} {calls}")
        if syntax.unmarked:
            options.append(calls)
    return either(*options)
