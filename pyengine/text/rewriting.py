"""Ways to restate a history for a template that cannot take it as it is. None drops any text."""

import json
from collections.abc import Sequence
from itertools import takewhile

from pyengine.text.messages import Message

History = Sequence[Message]

SYSTEM_ROLES = ("system", "developer")
TAGGED_RESULT = "<tool_response>\n{}\n</tool_response>"
_NO_QUESTION = {"role": "user", "content": ""}
_ACKNOWLEDGEMENT = {"role": "assistant", "content": "OK."}  # Mistral refuses an empty turn


def with_one_system_message(history: History) -> History:
    """Those at the start become one. A later one becomes a user's turn where it stands.

    Moving it to the start would lose when it was said, and the cached prefix too.
    """
    leading = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, history))
    rest = [
        {**message, "role": "user"} if message["role"] in SYSTEM_ROLES else message
        for message in history[len(leading) :]
    ]
    return [{**_joined(*leading), "role": "system"}, *rest] if leading else rest


def with_orphan_results_as_text(history: History) -> History:
    """A result that follows no call becomes a user's turn."""
    rewritten: list[Message] = []
    follows_call = False
    for message in history:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        elif not follows_call:
            message = _result_as_text(message)
        rewritten.append(message)
    return rewritten


def with_alternating_turns(history: History) -> History:
    """The user starts, and each of the user's turns is answered before the next.

    Calls and their results lie between a question and its answer.
    """
    rewritten = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, history))
    previous = "system"
    for message in history[len(rewritten) :]:
        kind = "calls" if "tool_calls" in message else message["role"]
        if kind == "assistant" and not message["content"]:
            continue
        if kind == previous and kind in ("user", "assistant"):
            message = _joined(rewritten.pop(), message)
        elif kind == "user" and previous in ("calls", "tool"):
            rewritten.append(_ACKNOWLEDGEMENT)
        elif kind != "user" and previous in ("system", "assistant"):
            rewritten.append(_NO_QUESTION)
        rewritten.append(message)
        previous = kind
    return [*rewritten, _NO_QUESTION] if previous == "system" else rewritten


def with_single_calls(history: History) -> History:
    """Several calls in one message become a message for each, followed by its result."""
    rewritten: list[Message] = []
    waiting: list[Message] = []  # messages of one call each, not yet written
    for message in history:
        if message["role"] != "tool":
            rewritten += waiting
            waiting = []
        elif waiting:
            ids = [each["tool_calls"][0].get("id") for each in waiting]
            answered = message.get("tool_call_id")
            count = ids.index(answered) + 1 if answered in ids else 1
            rewritten += waiting[:count]
            waiting = waiting[count:]
        if calls := message.get("tool_calls"):
            waiting = [{**message, "tool_calls": calls[:1]}]
            waiting += [{"role": "assistant", "content": "", "tool_calls": [c]} for c in calls[1:]]
        else:
            rewritten.append(message)
    return rewritten + waiting


def with_system_as_text(history: History, turn: int = 0) -> History:
    """The system message goes to the start of one of the user's turns: the first by default."""
    first, *rest = history
    users = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if first["role"] not in SYSTEM_ROLES or not users:
        return history
    rest[users[turn]] = _joined(first, rest[users[turn]])
    return rest


def with_results_as_text(history: History, form: str = TAGGED_RESULT) -> History:
    """Results become a user's turn, joined with its neighbours so that roles still alternate."""
    rewritten: list[Message] = []
    previous = None
    for message in history:
        role = message["role"]
        if role == "tool":
            message = _result_as_text(message, form)
        if {previous, role} in ({"tool"}, {"tool", "user"}):
            message = _joined(rewritten.pop(), message, separator="\n")
        rewritten.append(message)
        previous = role
    return rewritten


def _as_plain_turns(history: History) -> History:
    """Calls and results as text, which every template has a place for."""
    rewritten = []
    for message in history:
        plain = dict(message)
        calls = (call["function"] for call in plain.pop("tool_calls", ()))
        texts = [{"content": json.dumps(call, ensure_ascii=False)} for call in calls]
        rewritten.append(_joined(plain, *texts, separator="\n"))
    return with_alternating_turns(with_results_as_text(rewritten))


def _result_as_text(result: Message, form: str = TAGGED_RESULT) -> Message:
    return {"role": "user", "content": form.format(result["content"])}


def _joined(*messages: Message, separator: str = "\n\n") -> Message:
    """One message with the text of all. Of other fields, such as the role, the last counts."""
    fields = {key: value for message in messages for key, value in message.items()}
    texts = [message["content"] for message in messages]
    return {**fields, "content": separator.join(filter(None, texts))}


# The mildest come first.
REWRITES = (
    with_one_system_message,
    with_orphan_results_as_text,
    with_alternating_turns,
    with_single_calls,
    with_system_as_text,
)
LAST_RESORT = _as_plain_turns
