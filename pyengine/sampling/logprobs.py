"""The model's own probabilities, before any sampling option changes them."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pyengine import native
from pyengine.errors import ModelFileError
from pyengine.native.graph import Floats

_NOT_FINITE = "the model's logits are not finite: its weights are damaged, so fetch it again"


@dataclass(frozen=True)
class Logprob:
    """A token's natural log-probability, and those of the likeliest tokens, best first."""

    token: int
    logprob: float
    utf8: bytes  # a token may hold part of a character
    top: tuple["Logprob", ...] = ()

    @property
    def text(self) -> str:
        return self.utf8.decode(errors="replace")


def likeliest(logits: Floats, count: int) -> NDArray[np.int32]:
    """The ids of the largest logits, best first."""
    try:
        return native.top_k(logits, count)
    except FloatingPointError:
        raise ModelFileError(_NOT_FINITE) from None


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
