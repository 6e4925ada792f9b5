"""What a conversation is: OpenAI-style messages, checked once and put into one form."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

Message = Mapping[str, Any]
Messages = str | Sequence[Message]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_NESTING = 200


class Conversation(tuple[Message, ...]):
    """Messages in the form that templates read. `of` makes one from what a caller gives.

    Each has a known role and a string as its content. A call's arguments are a dict.
    """

    @classmethod
    def of(cls, messages: Messages) -> "Conversation":
        """Checked copies of `messages`. A conversation is passed through at no cost."""
        if isinstance(messages, Conversation):
            return messages
        if isinstance(messages, str):
            return cls([{"role": "user", "content": messages}])
        if not isinstance(messages, Sequence) or isinstance(messages, bytes):
            raise TypeError(
                f"messages must be a str or a list of messages, not {type(messages).__name__}"
            )
        if not messages:
            raise ValueError("messages is empty; a chat needs at least one")
        return cls(_checked(each, f"messages[{index}]") for index, each in enumerate(messages))


checked_messages = Conversation.of


def _checked(message: object, where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise TypeError(f"{where} must be a dict with a role and content, not {message!r:.60}")
    # Clients send absent fields as null, and templates ask whether a field is there.
    checked = {key: value for key, value in message.items() if value is not None}
    role = checked.get("role")
    if role not in ROLES:
        raise ValueError(f"{where} has the role {role!r:.60}; the roles are {', '.join(ROLES)}")
    if calls := checked.pop("tool_calls", None):
        if not isinstance(calls, list | tuple):
            raise TypeError(f"{where}.tool_calls must be a list, not {type(calls).__name__}")
        checked["tool_calls"] = [_checked_call(call, where) for call in calls]
    elif "content" not in checked:
        raise ValueError(f"{where} has no content")
    checked["content"] = _text(checked.get("content", ""), where)
    # Clients give a message's reasoning three names, and templates read one of the first two.
    for name in "reasoning_content", "thinking", "reasoning":
        if name in checked:
            return dict.fromkeys(["reasoning_content", "thinking"], checked[name]) | checked
    return checked


def _text(content: object, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise TypeError(
            f"{where}.content must be a str or a list of text parts, not {type(content).__name__}"
        )
    for part in content:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise ValueError(
                f"{where}.content has a part of type {kind!r:.60}; "
                'only {"type": "text", "text": "..."} is supported'
            )
    return "".join(part["text"] for part in content)


def _checked_call(call: object, where: str) -> dict[str, Any]:
    """OpenAI's protocol carries a call's arguments as JSON text; templates want the object."""
    if not isinstance(call, Mapping):
        raise TypeError(f"{where} has a tool call that is not a dict: {call!r:.60}")
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError(f'{where} has a tool call without {{"function": {{"name": "..."}}}}')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except ValueError as error:
            raise ValueError(
                f"{where} calls {function['name']!r} with arguments that are not JSON: {error}"
            ) from None
    return {**call, "function": {**function, "arguments": arguments}}


def plain_data(value: object, depth: int = 0) -> Any:
    """A copy in JSON's own types, so that a template can reach no object of the caller's."""
    if isinstance(value, str):
        return str.__str__(value)  # of an enum's member, the value and not the name
    if value is None or isinstance(value, int | float):
        return value
    if depth > MAX_NESTING:
        raise ValueError(
            f"messages, tools or template_args are nested too deeply; the limit is {MAX_NESTING}"
        )
    if isinstance(value, list | tuple):
        return [plain_data(item, depth + 1) for item in value]
    if isinstance(value, Mapping):
        return {plain_data(key): plain_data(item, depth + 1) for key, item in value.items()}
    raise TypeError(f"messages, tools and template_args hold JSON data, not {value!r:.60}")
