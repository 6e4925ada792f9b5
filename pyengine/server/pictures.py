"""Pictures in requests. Only data URLs pass, so no request can have a path or a URL opened."""

import json

from pyengine.server.errors import ApiError, Json

_MEDIA_PARTS = ("image", "image_url", "input_image", "input_audio", "file", "input_file")
_ONLY_DATA = (
    "this server opens no paths or URLs; send a picture as "
    '{"type": "image_url", "image_url": {"url": "data:image/jpeg;base64,..."}}'
)


def from_base64(text: str) -> Json:
    """The format is told from the bytes, whatever the URL says."""
    url = text if text.startswith("data:") else f"data:image/png;base64,{text}"
    return {"type": "image_url", "image_url": {"url": url}}


def screened(messages: list[Json], sees: bool) -> list[Json]:
    """Every API's messages go through this, since in Python a part may name a file."""
    return [_screened(message, sees) for message in messages]


def _screened(message: Json, sees: bool) -> Json:
    content = message.get("content")
    if message.get("role") == "tool" and isinstance(content, dict):  # data, whatever its "type"
        return message | {"content": json.dumps(content, ensure_ascii=False)}
    if message.get("role") == "tool":
        content = with_media_named(content, sees)
        message = message | {"content": content}
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and "image" in str(part.get("type")) and not _is_inline(part):
            raise ApiError(400, _ONLY_DATA, "messages")
    return message


def _is_inline(part: Json) -> bool:
    url = part.get("image_url")
    if isinstance(url, dict):
        url = url.get("url")
    is_data = isinstance(url, str) and url.startswith("data:")
    return is_data and part.get("type") in ("image_url", "input_image")


def with_media_named(result: object, sees: bool = True) -> object:
    """A tool's result, with a note in place of each part that the model cannot read.

    The user did not choose to send those, and cannot take them out of an agent's history, so a
    refusal would end the conversation for good.
    """

    def readable(part: object) -> object:
        if not isinstance(part, dict) or part.get("type") not in _MEDIA_PARTS:
            return part
        if sees and _is_inline(part):
            return part
        note = f"[The tool gave a part of type {part['type']}; you cannot read it.]"
        return {"type": "text", "text": note}

    return list(map(readable, result)) if isinstance(result, list) else result
