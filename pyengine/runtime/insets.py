"""Parts of a prompt that are not causal text, such as a picture or an encoder's whole input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pyengine.native import Segment
from pyengine.native.graph import Floats
from pyengine.native.kernels import MAX_ROPE_AXES
from pyengine.native.state import Integers
from pyengine.runtime.state import CacheKeys


class LateRows(NamedTuple):
    """Rows that are costly, and so are made only for a step that needs them."""

    digest: bytes  # of all that decides them
    make: Callable[[], Floats]


@dataclass(frozen=True, eq=False)
class Inset:
    """The tokens from `start` to `end` of a prompt."""

    start: int
    end: int
    bidirectional: bool = True  # each token sees all of the inset, which must then fit one step
    rows: Floats | LateRows | None = None  # [tokens, width], in place of the tokens' embeddings
    # [tokens, axes], from the rope position that the inset begins at. The text that follows goes
    # on after the largest. By default the tokens are numbered like text.
    rope_offsets: Integers | None = None

    @cached_property
    def digest(self) -> bytes:
        import hashlib

        digest = hashlib.sha256(repr(self.bidirectional).encode())
        rows = self.rows
        given = np.frombuffer(rows.digest, np.uint8) if isinstance(rows, LateRows) else rows
        for array in (given, self.rope_offsets):
            digest.update(repr(None if array is None else (array.shape, array.dtype)).encode())
            digest.update(b"" if array is None else array.tobytes())
        return digest.digest()


def check_insets(insets: Sequence[Inset], length: int, step_rows: int, width: int) -> None:
    """`width` is that of the rows which the model takes in place of tokens."""
    previous_end = 0
    for inset in insets:
        if not previous_end <= inset.start < inset.end <= length:
            raise ValueError("Insets must lie inside the prompt, in order and apart")
        previous_end = inset.end
        count = inset.end - inset.start
        rows = None if isinstance(inset.rows, LateRows) else inset.rows
        if any(each is not None and len(each) != count for each in (rows, inset.rope_offsets)):
            raise ValueError(f"An inset of {count} tokens needs a row for each")
        if rows is not None and rows.shape[1] != width:
            raise ValueError(f"The model takes no rows that are {rows.shape[1]} wide")
        if inset.bidirectional and count > step_rows:
            raise ValueError(f"{count} tokens must see each other, but a step takes {step_rows}")


def cache_keys(tokens: Sequence[int], insets: Sequence[Inset]) -> CacheKeys:
    """Each key of an inset depends on all of it, and is negative, unlike any token's id."""
    keys = np.array(tokens, np.int64)
    for inset in insets:
        import hashlib

        own = keys[inset.start : inset.end]
        noise = hashlib.shake_256(inset.digest + own.tobytes()).digest(own.nbytes)
        own[:] = np.frombuffer(noise, np.int64) | np.iinfo(np.int64).min
    return keys


def inset_around(insets: Sequence[Inset], position: int) -> Inset | None:
    """The bidirectional inset that a segment would cut if it ended at `position`."""
    cut = (each for each in insets if each.bidirectional and each.start < position < each.end)
    return next(cut, None)


def with_insets(segment: Segment, insets: Sequence[Inset]) -> Segment:
    """The segment with the key ranges, rope positions and given rows that `insets` call for."""
    start = segment.position
    insets = [each for each in insets if each.end > start or each.rope_offsets is not None]
    if not insets:
        return segment
    positions = np.arange(start, start + len(segment.tokens), dtype=np.int32)
    key_ranges = np.stack([np.zeros_like(positions), positions + 1], axis=1)
    rope_positions = positions[:, None].repeat(MAX_ROPE_AXES, axis=1)
    given_rows = []
    shift = 0  # of the rope positions of text
    for inset in insets:
        inside = (inset.start <= positions) & (positions < inset.end)
        indices = positions[inside] - inset.start
        if inset.bidirectional:
            key_ranges[inside, 1] = inset.end
        if inset.rows is not None and len(indices):
            rows = inset.rows.make() if isinstance(inset.rows, LateRows) else inset.rows
            given_rows.append((max(0, inset.start - start), rows[indices]))
        if (offsets := inset.rope_offsets) is not None:
            rope_positions[inside, : offsets.shape[1]] = inset.start + shift + offsets[indices]
            change = int(offsets.max()) + 1 - len(offsets)
            rope_positions[positions >= inset.end] += change
            shift += change
    return segment._replace(
        key_ranges=key_ranges, rope_positions=rope_positions, given_rows=given_rows
    )
