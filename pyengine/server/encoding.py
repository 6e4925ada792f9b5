"""Writing JSON without holding much of it: logprobs and embeddings can run to gigabytes."""

import asyncio
import json
from collections.abc import Iterable, Iterator
from tempfile import SpooledTemporaryFile
from typing import Self

import pyengine
from pyengine.server.errors import Json

_BYTES_IN_MEMORY = 2**19
_BLOCK_BYTES = 2**16
_ITEMS_A_PIECE = 128


def encoded(content: object, *, ensure_ascii: bool = False) -> bytes:
    """Compact JSON. A `Logprob` in it is written as in OpenAI's chats and responses."""
    return json.dumps(
        content, ensure_ascii=ensure_ascii, separators=(",", ":"), default=_logprob_entry
    ).encode()


def _logprob_entry(logprob: pyengine.Logprob) -> Json:
    def entry(each: pyengine.Logprob) -> Json:
        return {"token": each.text, "logprob": each.logprob, "bytes": list(each.utf8)}

    return entry(logprob) | {"top_logprobs": list(map(entry, logprob.top))}


def _pieces(content: object) -> Iterator[bytes]:
    """What `encoded` gives, in small pieces: a worker thread keeps memory that it once needed."""
    if isinstance(content, dict) and content:
        for index, (name, member) in enumerate(content.items()):
            yield (b"," if index else b"{") + encoded(name) + b":"
            yield from _pieces(member)
        yield b"}"
    elif isinstance(content, list) and len(content) > _ITEMS_A_PIECE:
        for start in range(0, len(content), _ITEMS_A_PIECE):
            yield (b"," if start else b"[") + encoded(content[start : start + _ITEMS_A_PIECE])[1:-1]
        yield b"]"
    elif isinstance(content, list) and content and isinstance(content[0], dict):
        for index, item in enumerate(content):
            yield b"," if index else b"["
            yield from _pieces(item)
        yield b"]"
    else:
        yield encoded(content)


class SpooledList:
    """The items of a JSON list, kept until all are ready: in a nameless file, once they are large.

    They cannot be sent as they come, since a later one may fail and the status goes first.
    """

    def __init__(self) -> None:
        self.size = 0  # in bytes, with the commas but not the brackets
        self._file = SpooledTemporaryFile(_BYTES_IN_MEMORY)  # noqa: SIM115

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    async def extend(self, items: Iterable[object]) -> None:
        await asyncio.to_thread(self._write, items)

    def blocks(self) -> Iterator[bytes]:
        self._file.seek(0)
        while block := self._file.read(_BLOCK_BYTES):
            yield block

    def _write(self, items: Iterable[object]) -> None:
        for item in items:
            if self.size:
                self.size += self._file.write(b",")
            self.size += sum(map(self._file.write, _pieces(item)))
