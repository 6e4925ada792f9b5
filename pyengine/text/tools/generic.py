"""Telling a model of its tools, where its chat template has no way to."""

import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from pyengine.text.messages import Message
from pyengine.text.rewriting import SYSTEM_ROLES, History
from pyengine.text.tools.definitions import Tool

_DEFAULT_SYSTEM = "You are a helpful assistant. "
GENERIC_FORM = """\
Answer questions and chat in plain words. You also have these functions:
{definitions}

Only when the user asks for what one of them does, reply with a call for each thing asked:
<tool_call>
{{"name": "...", "arguments": {{...}}}}
</tool_call>

The chat starts with examples that use other functions."""

# Without tags: a small model that has seen <tool_response> writes it in place of <tool_call>.
GENERIC_RESULT = "Function result: {}"


def _call(name: str, **arguments: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


# Told only in words, a small model calls always or never, and again after each result. So it is
# shown no call, several calls, and an answer from results. Their order sways it, so
# measure any change with `python -m benchmarks.answers`.
_EXAMPLES: History = (
    {"role": "user", "content": "How many legs has a spider?"},
    {"role": "assistant", "content": "A spider has eight legs."},
    {"role": "user", "content": "Book a taxi to the airport and translate 'house'."},
    {
        "role": "assistant",
        "content": "",
        "tool_calls": [_call("book_taxi", to="airport"), _call("translate", word="house")],
    },
    {"role": "tool", "content": "Booked."},
    {"role": "tool", "content": "maison"},
    {"role": "assistant", "content": "Your taxi is booked, and 'house' is 'maison'."},
)


def with_generic_form(history: History, tools: Sequence[Tool]) -> History:
    """The tools end the system message, and examples of their use come before the first turn."""
    definitions = (json.dumps(vars(tool), ensure_ascii=False) for tool in tools)
    form = GENERIC_FORM.format(definitions="\n".join(definitions))
    system: list[Message] = list(takewhile(lambda turn: turn["role"] in SYSTEM_ROLES, history))
    turns = history[len(system) :]
    if system:
        system[-1] = {**system[-1], "content": f"{system[-1]['content']}\n\n{form}"}
    else:
        system = [{"role": "system", "content": _DEFAULT_SYSTEM + form}]
    return [*system, *_EXAMPLES, *turns]
