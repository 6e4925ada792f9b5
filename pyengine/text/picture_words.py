"""A picture passes through histories, tools and templates as a word that no user can guess."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyengine.text.messages import Message, Messages

_SECRET = f"{int.from_bytes(os.urandom(12)):030d}"  # digits, which no escaping alters
PICTURE_WORD = re.compile(rf"({_SECRET}\d{{8}})")
_URL_TYPES = ("image_url", "input_image")


class PicturePart(NamedTuple):
    source: object
    detail: object
    where: str
    is_url: bool  # as OpenAI's parts are, which must never be taken for a path


def has_pictures(messages: object) -> bool:
    is_list = isinstance(messages, list | tuple)
    return is_list and any(_is_picture(part) for each in messages for part in _parts(each))  # type: ignore[attr-defined]


def with_picture_words(messages: Messages) -> tuple[list[Any], dict[str, PicturePart]]:
    """The messages with a word in place of each picture, and the pictures by their words."""
    pictures: dict[str, PicturePart] = {}

    def as_text(part: Mapping[str, Any], where: str) -> dict[str, str]:
        word = f"{_SECRET}{len(pictures):08d}"
        is_url = part["type"] in _URL_TYPES
        source = part.get("image_url" if is_url else "image")
        detail = part.get("detail")
        if is_url and isinstance(source, Mapping):
            detail = source.get("detail", detail)
            source = source.get("url")
        pictures[word] = PicturePart(source, detail, where, is_url)
        return {"type": "text", "text": word}

    restated: list[Any] = list(messages)
    for index, message in enumerate(restated):
        if any(map(_is_picture, parts := _parts(message))):
            content = [
                as_text(part, f"The picture in messages[{index}].content[{number}]")
                if _is_picture(part)
                else part
                for number, part in enumerate(parts)
            ]
            restated[index] = {**message, "content": content}
    return restated, pictures


def as_parts(message: Message) -> Message:
    """For a template that marks pictures itself. Each word follows its picture's marker."""
    parts: list[dict[str, str]] = []
    for piece in filter(None, PICTURE_WORD.split(message["content"])):
        if PICTURE_WORD.fullmatch(piece):
            parts.append({"type": "image"})
        parts.append({"type": "text", "text": piece})
    return {**message, "content": parts or [{"type": "text", "text": ""}]}


def _parts(message: object) -> list[Any]:
    content = message.get("content") if isinstance(message, Mapping) else None
    return list(content) if isinstance(content, list | tuple) else [content]


def _is_picture(part: object) -> bool:
    """A tool's own data may also call its type "image"."""
    if not isinstance(part, Mapping):
        return False
    return part.get("type") in _URL_TYPES or (part.get("type") == "image" and "image" in part)
