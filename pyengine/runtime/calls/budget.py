"""One budget for what a model's calls hold: KV cache, grammars, transcripts and results.

The pool counts the KV cache exactly. The rest is estimated here, and taken from the pool's room.
"""

from __future__ import annotations

import mmap
import sys
from bisect import bisect_right
from collections.abc import Callable
from weakref import proxy

import numpy as np

from pyengine.runtime.engine import engine
from pyengine.runtime.info import ModelInfo
from pyengine.runtime.reply import Reply
from pyengine.runtime.request import Request
from pyengine.runtime.state import Pool

LEAST_CONTEXT = 256  # tokens; a model with less room is of no use

# Resident sizes, measured on Linux.
LOGPROB_BYTES = 170
_MATCHER_BYTES = 250_000  # a reply's place in its grammar
_MATCHER_BYTES_PER_CHARACTER = 40  # of the grammar
_REQUEST_BYTES = 4000
_TOKEN_BYTES = 400  # its id, its piece of the transcript, and its n-grams for speculation
_REPLY_BYTES = 1000
_REPLY_TOKEN_BYTES = 45
_FLOAT_BYTES = 32
_INDEX_BYTES_PER_VOCABULARY_TOKEN = 600
_SCHEMA_LIBRARIES_BYTES = 18_000_000  # llguidance, jsonschema and pydantic
_ADDRESS_SPACE_TO_COMPILE = 32 << 20
# Attention's partial results, and what the tokenizer and the prefix cache note of a long text.
_SCRATCH_BYTES_PER_TOKEN = 9000
_MOST_SCRATCH_BYTES = 20_000_000


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size > 5e5 else f"{size:,.0f} bytes"


def allowance(context_length: int) -> int:
    """What a memory estimate sets aside for calls, so that they leave a full context its room."""
    return 8 * _MATCHER_BYTES + _TOKEN_BYTES * context_length


def sequence_scratch(length: int) -> int:
    return min(_SCRATCH_BYTES_PER_TOKEN * length, _MOST_SCRATCH_BYTES)


def matcher_bytes(grammar: str) -> int:
    return _MATCHER_BYTES + _MATCHER_BYTES_PER_CHARACTER * len(grammar)


def result_bytes(result: object) -> int:
    if isinstance(result, Reply):
        logprobs = sum(1 + len(each.top) for each in result.logprobs or ())
        return _REPLY_BYTES + _REPLY_TOKEN_BYTES * len(result.tokens) + LOGPROB_BYTES * logprobs
    if isinstance(result, np.ndarray):
        return result.nbytes
    floats = len(result) if isinstance(result, dict) else 0
    return sys.getsizeof(result) + _FLOAT_BYTES * floats


class Ledger:
    """What calls hold. It needs no lock: each holder writes only the entries under its own `id`."""

    def __init__(self, state_bytes: Callable[[int], int], allowance: int) -> None:
        self.streams: dict[int, int] = {}  # bytes that a caller may keep for as long as it likes
        self.batches: dict[int, int] = {}  # bytes that blocking calls hold until they return
        self.lengths: dict[int, int] = {}  # the tokens of each unfinished request
        self._state_bytes = state_bytes
        self._allowance = allowance

    def held(self, limit: float) -> float:
        """The bytes to take from a pool of this limit.

        Batches push out cached prompts and make calls wait, but never make one fail: their windows
        are small, and their results are the caller's to keep.
        """
        streams = sum(self.streams.values()) - self._allowance
        everything = streams + sum(self.batches.values())
        return max(0, streams, min(everything, self.spare(limit)))

    def spare(self, limit: float) -> float:
        """What is left when the longest request runs alone."""
        return max(0, limit - self._state_bytes(max(self.lengths.values(), default=0)))


class Budget:
    """Says what fits in one model's memory. Any number of threads may use it."""

    def __init__(
        self, pool: Pool, state_bytes: Callable[[int], int], info: ModelInfo, *, strict: bool
    ) -> None:
        """`state_bytes` is for a sequence of a given length. `strict` means a memory_limit."""
        self._pool = pool
        self._state_bytes = state_bytes
        self._context_length = info.context_length
        self._allowance = allowance(info.context_length)
        self._index_bytes = _INDEX_BYTES_PER_VOCABULARY_TOKEN * info.vocabulary_size
        self._index_bytes += _SCHEMA_LIBRARIES_BYTES
        self._indexed = False
        self._strict = strict
        self.ledger = ledger = Ledger(state_bytes, self._allowance)
        weak_pool = proxy(pool)  # in a cycle, a dropped model's KV cache would wait for the GC
        pool.held_elsewhere = lambda: ledger.held(weak_pool.limit)

    @property
    def limit(self) -> float:
        return self._pool.limit

    def longest(
        self, prompt_length: int = 0, working_bytes: int = 0, reply_token_bytes: int = 0
    ) -> int:
        """The most tokens that one sequence can reach. No other call makes a difference."""

        def needs(length: int) -> int:
            reply = reply_token_bytes * max(0, length - prompt_length)
            held = _REQUEST_BYTES + working_bytes + _TOKEN_BYTES * length + reply
            return self._state_bytes(length) + max(0, held - self._allowance)

        if needs(self._context_length) <= self.limit:
            return self._context_length
        return bisect_right(range(1, self._context_length), self.limit, key=needs)

    def check_streams(self) -> None:
        """Raise if the open streams leave no room for the longest of them to run."""
        if self.ledger.held(self.limit) > self.ledger.spare(self.limit):
            streams = self.ledger.streams
            raise MemoryError(
                f"{len(streams)} streams hold {megabytes(sum(streams.values()))}, which leaves no "
                "room for this one. Drop those that were read, use a batch, or allow more memory."
            )

    def make_room_for_grammar(self) -> None:
        """The first grammar builds an index of the vocabulary, at the expense of the KV cache."""
        size = _ADDRESS_SPACE_TO_COMPILE + (0 if self._indexed else self._index_bytes)
        try:
            # llguidance aborts the process when an allocation fails, so try one first.
            mmap.mmap(-1, size, access=mmap.ACCESS_COPY).close()
        except OSError as error:
            raise MemoryError(
                f"schema and tools need up to {megabytes(size)} more memory, which the system "
                f"refuses ({error.strerror}). Raise the process's limit (ulimit -v)."
            ) from None
        if not self._indexed:
            engine.call(self._reserve_index)

    def _reserve_index(self) -> None:
        if self._indexed:
            return

        def needs(length: int) -> int:
            return self._state_bytes(length) + sequence_scratch(length)

        # Sequences will be shorter, so some of the scratch memory for a full context is free too.
        room = self.limit + sequence_scratch(self._context_length) - self._index_bytes
        least = min(LEAST_CONTEXT, self._context_length)
        if self._strict and needs(least) > room:
            raise MemoryError(
                f"schema and tools take {megabytes(self._index_bytes)}, for which memory_limit "
                f"leaves no room. Raise it by at least {megabytes(needs(least) - room + 5e5)}."
            )
        longest = bisect_right(range(1, self._context_length + 1), room, key=needs)
        limit = max(room - sequence_scratch(longest), self._state_bytes(least))
        self._pool.shrink(max(0, int(self.limit - limit)))
        self._indexed = True


class ChargedRequest(Request):
    """A request that is in a ledger, from `charge` until it is dropped."""

    held_bytes = 0

    def charge(self, ledger: Ledger, working_bytes: int = 0, reply_token_bytes: int = 0) -> None:
        """`working_bytes` are freed when it ends; `reply_token_bytes` come with each new token."""
        self._ledger = ledger
        self._account = ledger.batches
        self._working_bytes = working_bytes
        self._reply_token_bytes = reply_token_bytes
        self._first_length = len(self.tokens)
        self.recount()

    def charge_as_stream(self) -> None:
        self._ledger.streams[id(self)] = self._account.pop(id(self))
        self._account = self._ledger.streams

    def recount(self) -> None:
        length = len(self.tokens)
        reply = self._reply_token_bytes * (length - self._first_length)
        self.held_bytes = _REQUEST_BYTES + self._working_bytes + _TOKEN_BYTES * length + reply
        self._account[id(self)] = self.held_bytes
        self._ledger.lengths[id(self)] = length

    def end(self, error: BaseException | None = None) -> None:
        self._working_bytes = 0
        self.recount()
        del self._ledger.lengths[id(self)]
        super().end(error)

    def __del__(self) -> None:
        if self.held_bytes:
            self._account.pop(id(self), None)
            self._ledger.lengths.pop(id(self), None)
