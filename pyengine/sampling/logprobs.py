"""The model's own probabilities, before any sampling option changes them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pyengine import native
from pyengine.errors import ModelFileError
from pyengine.native.graph import Floats

_MOST_IN_A_HEAP = 256
_NOT_FINITE = "the model's logits are not finite: its weights are damaged, so fetch it again"


@dataclass(frozen=True, slots=True)
class Logprob:
    """A token's natural log-probability, and those of the likeliest tokens, best first."""

    token: int
    logprob: float
    utf8: bytes  # a token may hold part of a character
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


class Choice(NamedTuple):
    token: int
    logprob: Logprob | None  # if the caller asked for them


def likeliest(logits: Floats, count: int) -> NDArray[np.int32]:
    """The ids of the largest logits, best first."""
    try:
        if count <= _MOST_IN_A_HEAP:
            return native.top_k(logits, count)
        native.top_k(logits, 1)  # which checks every logit
    except FloatingPointError:
        raise ModelFileError(_NOT_FINITE) from None
    return _ranking(logits, count)


def _ranking(logits: Floats, count: int) -> NDArray[np.int32]:
    """NumPy sorts integers far faster than it sorts indices, so a key holds a logit and its id."""
    bits = np.subtract(0, logits, dtype=np.float32).view(np.int32)  # unlike negation, never -0
    rising = bits ^ (bits >> 31 & 0x7FFFFFFF)
    keys = rising.astype(np.int64) << 32 | np.arange(len(logits))
    if count < len(keys):
        keys = np.partition(keys, count)[:count]
    return np.sort(keys).astype(np.int32)


def log_total(logits: Floats) -> float:
    """What to subtract from a row of logits to make them log-probabilities."""
    best = logits.max()
    if not np.isfinite(best):
        raise ModelFileError(_NOT_FINITE)
    shifted = logits - best
    return float(best) + float(np.log(np.exp(shifted, out=shifted).sum()))


def token_logprob(
    logits: Floats, token: int, alternatives: int, token_bytes: Callable[[int], bytes]
) -> Logprob:
    """The entry of `reply.logprobs` for a token that was chosen from `logits`."""
    total = log_total(logits)

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        return Logprob(token, float(logits[token]) - total, token_bytes(token), top)

    best = likeliest(logits, alternatives).tolist() if alternatives else []
    return entry(token, tuple(map(entry, best)))
