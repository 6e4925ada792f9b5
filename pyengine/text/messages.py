"""What a conversation is: OpenAI-style messages, checked once and put into one form."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

Message = Mapping[str, Any]
Messages = str | Sequence[Message]

ROLES = ("system", "developer", "user", "assistant", "tool")
MAX_NESTING = 200
LANGUAGE_FIELDS = ("source_lang_code", "target_lang_code")  # of a part, for a model that translates

_OTHER_ROLES = {"function": "tool", "ipython": "tool", "model": "assistant"}
_REASONING = ("reasoning_content", "thinking", "reasoning")  # templates read the first two
_FIELDS = {"role", "name", "tool_call_id", "annotations", "refusal", *_REASONING}
# The field that holds the text of each type of part.
_TEXT_PARTS = {"text": "text", "input_text": "text", "output_text": "text", "refusal": "refusal"}
_REASONING_PARTS = {"thinking": "thinking", "reasoning": "text", "reasoning_text": "text"}
_MEDIA_PART = re.compile("(input_)?(image|audio|video|file|document)(_url)?")
_MEDIA_FIELDS = ("data", "source", "image_url", "file_data", "file_id", "file_url")
# JavaScript leaves half of an emoji where it cuts a string. The halves from DC80 to DCFF are
# how Python marks bytes that it could not decode, and the tokenizer reports those.
_HALF_CHARACTER = re.compile("[\ud800-\udc7f\udd00-\udfff]")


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
            messages = [{"role": "user", "content": messages}]
        if not isinstance(messages, Sequence) or isinstance(messages, bytes):
            raise TypeError(
                f"messages must be a str or a list of messages, not {type(messages).__name__}"
            )
        if not messages:
            raise ValueError("messages is empty; a chat needs at least one")
        return cls(_message(each, f"messages[{index}]") for index, each in enumerate(messages))


def plain_data(value: object, depth: int = 0) -> Any:
    """A copy in JSON's own types, so that a template can reach no object of the caller's."""
    if isinstance(value, str):
        text = str.__str__(value)  # of an enum's member, the value and not the name
        return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text)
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


def _message(given: object, where: str) -> Message:
    if not isinstance(given, Mapping):
        raise TypeError(f"{where} must be a dict with a role and content, not {given!r:.60}")
    # Clients send absent fields as null, and templates ask whether a field is there.
    message = {key: value for key, value in plain_data(given).items() if value is not None}
    role = message["role"] = _OTHER_ROLES.get(str(message.get("role")), message.get("role"))
    if role not in ROLES:
        raise ValueError(f"{where} has the role {role!r:.60}; the roles are {', '.join(ROLES)}")
    if message.get("audio"):
        raise ValueError(f"{where}.audio is not supported; give its transcript as content")

    # llama-cpp-python repeats the first of the calls in the older field.
    older_call = message.pop("function_call", None)
    if calls := message.pop("tool_calls", None) or (older_call and [older_call]):
        if not isinstance(calls, list):
            raise TypeError(f"{where}.tool_calls must be a list, not {type(calls).__name__}")
        message["tool_calls"] = [_call(call, where) for call in calls]
    elif "content" not in given and (others := message.keys() - _FIELDS):
        raise ValueError(f"{where} has no content, and {min(map(str, others))!r:.60} is not read")

    content = message.get("content", "")
    if role == "tool" and not _is_content(content):
        content = json.dumps(content, ensure_ascii=False)
    text, reasoning = _texts(content, where)
    message["content"] = text + str(message.pop("refusal", ""))
    if isinstance(content, list) and content and isinstance(content[0], dict):
        message |= {name: content[0][name] for name in LANGUAGE_FIELDS if name in content[0]}
    stated = [message[name] for name in _REASONING if name in message]
    if stated or reasoning:
        message = dict.fromkeys(_REASONING[:2], stated[0] if stated else reasoning) | message
    return message


def _is_content(content: object) -> bool:
    """Whether a tool's result is text or parts, and not the data that the tool returned."""
    if not isinstance(content, list):
        return isinstance(content, str)
    return bool(content) and (all(map(_is_text_part, content)) or any(map(_is_media, content)))


def _is_text_part(item: object) -> bool:
    if not isinstance(item, dict) or str(item.get("type")) not in _TEXT_PARTS:
        return False
    return isinstance(item.get(_TEXT_PARTS[item["type"]]), str)


def _is_media(item: object) -> bool:
    """Data has types too: a folder's listing holds {"type": "file", "name": "a.txt"}."""
    if not isinstance(item, dict) or not _MEDIA_PART.fullmatch(str(item.get("type"))):
        return False
    return not item.keys().isdisjoint([item["type"], *_MEDIA_FIELDS])


def _texts(content: object, where: str) -> tuple[str, str]:
    """The text of a message's content, and the reasoning in it."""
    if not isinstance(content, str | list | dict):
        raise TypeError(
            f"{where}.content must be a str or a list of text parts, not {type(content).__name__}"
        )
    text: list[str] = []
    reasoning: list[str] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            part = {"type": "text", "text": part}
        kind = str(part.get("type", "text"))
        words = part.get(_TEXT_PARTS.get(kind) or _REASONING_PARTS.get(kind))
        if not isinstance(words, str):
            raise ValueError(
                f"{where}.content has a part of type {kind!r:.60} that holds no text; "
                'only text and pictures are supported, as in {"type": "text", "text": "..."} '
                'and {"type": "image", "image": ...}'
            )
        (text if kind in _TEXT_PARTS else reasoning).append(words)
    return "".join(text), "".join(reasoning)


def _call(call: object, where: str) -> dict[str, Any]:
    if not isinstance(call, dict):
        raise TypeError(f"{where} has a tool call that is not a dict: {call!r:.60}")
    if "function" not in call:  # a bare function, or the call of a tool that takes free text
        bare = call["custom"] if isinstance(call.get("custom"), dict) else call
        arguments = {"input": bare["input"]} if "input" in bare else bare.get("arguments")
        identity = {"id": call["id"]} if "id" in call else {}
        named = {"name": bare.get("name"), "arguments": arguments}
        call = {**identity, "type": "function", "function": named}
    function = call["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError(f'{where} has a tool call without {{"function": {{"name": "..."}}}}')
    return {**call, "function": {**function, "arguments": _arguments(function.get("arguments"))}}


def _arguments(given: object) -> dict[str, Any]:
    """OpenAI's protocol carries arguments as JSON text; templates want the object.

    Agents send back what a model wrote, even if it was cut off. That is kept under one key.
    """
    arguments = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(given.strip() or "null")
    if arguments is None:
        return {}
    return arguments if isinstance(arguments, dict) else {"invalid_arguments": arguments}
