"""Reading a reply while it is generated, from threads or from asyncio."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any, Self

from pyengine.runtime.calls import shutdown
from pyengine.runtime.calls.gateway import CLOSED, Gateway
from pyengine.runtime.calls.generations import ChargedGeneration
from pyengine.runtime.calls.handle import Handle
from pyengine.runtime.reply import Delta, Reply, Usage, merged


class Stream(Handle):
    """A reply under way. Iterate it, with `for` or `async for`, for pieces of its text.

    `reply`, or `await stream`, waits for the whole. The work stops when the stream is closed or
    dropped, and when a wait for it is interrupted or cancelled.
    """

    def __init__(self, generation: ChargedGeneration, gateway: Gateway) -> None:
        self._generation = generation
        self._model_closed = gateway.closed
        self._unread = 0  # the index of the next delta
        self._open = True
        self._reply: Reply | None = None
        generation.charge_as_stream()
        with self._closing_on_error():
            gateway.budget.check_streams()
            gateway.submit([generation])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while deltas := self._read(1):
            if deltas[0].text:
                return deltas[0].text
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while deltas := await self._read_async(1):
            if deltas[0].text:
                return deltas[0].text
        raise StopAsyncIteration

    @property
    def deltas(self) -> Deltas:
        """The stream with its reasoning, tool calls and logprobs, in place of text alone."""
        return Deltas(self)

    @property
    def usage(self) -> Usage:
        """The counts so far. It does not wait."""
        return self._generation.usage

    @property
    def reply(self) -> Reply:
        """The whole reply. That of a closed stream is as far as it got."""
        with self._closing_on_error():
            self._generation.ending.wait(self._generation.has_ended)
        if self._reply is None:
            self._check()
            self._reply = self._generation.reply()
        return self._reply

    def __await__(self) -> Generator[Any, None, Reply]:
        with self._closing_on_error():
            yield from self._generation.ending.wait_async(self._generation.has_ended).__await__()
        return self.reply

    def close(self) -> None:
        """Stop the work. It does not block, and may be called from any thread."""
        self._open = False
        self._generation.cancel()

    def _read(self, most: int | None = None) -> list[Delta]:
        """Wait for unread deltas. The list is empty only when the stream has ended."""
        if not self._readable():
            with self._closing_on_error():
                self._generation.progress.wait(self._readable)
        return self._take(most)

    async def _read_async(self, most: int | None = None) -> list[Delta]:
        with self._closing_on_error():
            await self._generation.progress.wait_async(self._readable)
        return self._take(most)

    def _readable(self) -> bool:
        generation = self._generation
        return generation.has_ended() or self._unread < len(generation.transcript.deltas)

    def _take(self, most: int | None) -> list[Delta]:
        if not self._open:
            return []
        start = self._unread
        end = None if most is None else start + most
        deltas = self._generation.transcript.deltas[start:end]
        self._unread += len(deltas)
        if not deltas or self._model_closed.is_set():
            self._check()
        if not deltas:
            self._open = False
        return deltas

    def _check(self) -> None:
        shutdown.end_thread_if_exiting()
        if self._open and self._reply is None and self._model_closed.is_set():
            raise ValueError(CLOSED)
        if self._generation.error is not None:
            raise self._generation.error

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise


class Deltas:
    """Iterates a stream, with `for` or `async for`. Each delta holds all that was waiting."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Delta:
        if deltas := self._stream._read():
            return merged(deltas)
        raise StopIteration

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Delta:
        if deltas := await self._stream._read_async():
            return merged(deltas)
        raise StopAsyncIteration
