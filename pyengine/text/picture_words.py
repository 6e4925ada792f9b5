"""A picture passes through histories, tools and templates as a word that no user can guess."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from pyengine.text.messages import Message, Messages

_SECRET = f"{int.from_bytes(os.urandom(12)):030d}"  # digits, which no escaping alters
PICTURE_WORD = re.compile(rf"({_SECRET}\d{{8}})")
_URL_TYPES = ("image_url", "input_image")
_TOOL_ROLES = ("tool", "function", "ipython")


class PicturePart(NamedTuple):
    source: object
    detail: object
    is_url: bool  # as OpenAI's parts are, which must never be taken for a path
    where: str = ""


def has_pictures(messages: object) -> bool:
    return isinstance(messages, list | tuple) and any(map(_pictures_of, messages))


def with_picture_words(messages: Messages) -> tuple[list[Any], dict[str, PicturePart]]:
    """The messages with a word in place of each picture, and the pictures by their words."""
    pictures: dict[str, PicturePart] = {}
    restated: list[Any] = list(messages)
    for index, message in enumerate(restated):
        content = _parts(message)
        for number, picture in _pictures_of(message).items():
            word = f"{_SECRET}{len(pictures):08d}"
            where = f"The picture in messages[{index}].content[{number}]"
            pictures[word] = picture._replace(where=where)
            content[number] = {"type": "text", "text": word}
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


def _pictures_of(message: Any) -> dict[int, PicturePart]:
    """By the numbers of their parts."""
    pictures = {}
    for number, part in enumerate(_parts(message)):
        if isinstance(part, Mapping) and (picture := _picture(part)):
            # A tool's data may look like a part, and must not get a file opened.
            is_name = isinstance(picture.source, str | None)
            is_inline = not is_name or str(picture.source).startswith("data:")
            if is_inline or message.get("role") not in _TOOL_ROLES:
                pictures[number] = picture
    return pictures


def _picture(part: Mapping[str, Any]) -> PicturePart | None:
    kind = part.get("type")
    if kind == "image" and "image" in part:
        return PicturePart(part["image"], part.get("detail"), is_url=False)
    if kind not in _URL_TYPES:
        return None
    url = part.get("image_url")
    if isinstance(url, Mapping):
        return PicturePart(url.get("url"), url.get("detail", part.get("detail")), is_url=True)
    return PicturePart(url, part.get("detail"), is_url=True)
