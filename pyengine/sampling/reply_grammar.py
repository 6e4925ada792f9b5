"""The grammar of a whole reply: reasoning, then an answer or calls."""

from pyengine.sampling.call_grammar import calls_rule
from pyengine.sampling.lark import ANY_TEXT, Rules, either, not_starting_with, without
from pyengine.text.prompt import Reasoning
from pyengine.text.tools import ToolUse


def reply_rule(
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
