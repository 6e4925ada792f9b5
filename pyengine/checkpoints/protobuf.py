"""As much of the protocol buffer encoding as a SentencePiece model needs."""

from collections.abc import Iterator
from typing import Any


def fields(message: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number and value: an int if it is a varint, else its bytes."""
    position = 0
    while position < len(message):
        key, position = varint(message, position)
        number, wire_type = divmod(key, 8)
        if wire_type in (0, 2):
            value, position = varint(message, position)
            if wire_type == 0:
                yield number, value
                continue
        elif wire_type in (1, 5):
            value = 8 if wire_type == 1 else 4
        else:
            raise ValueError("it is not a SentencePiece model")
        if position + value > len(message):
            raise ValueError("it is cut short, or is not a SentencePiece model")
        yield number, message[position : position + value]
        position += value


def varint(message: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(message[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is cut short, or is not a SentencePiece model")
