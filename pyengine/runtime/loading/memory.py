"""How much memory a model takes, and how much context fits a limit."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable

from pyengine.architectures import Network
from pyengine.checkpoints import Tensor
from pyengine.native import PAGE_TOKENS, Plan, StateLayout
from pyengine.native.weights import copied_bytes
from pyengine.runtime.info import MemoryEstimate
from pyengine.runtime.runner import MOST_LOGIT_ROWS
from pyengine.runtime.state import Pool, state_bytes

# Resident sizes, measured on Linux.
INTERPRETER_BYTES = 42_000_000  # Python with NumPy, Jinja and pyengine
_BYTES_PER_VOCABULARY_TOKEN = 280
# A token reads one row of a table. The system maps its neighbours too, but tokens repeat.
_TABLE_BYTES_PER_TOKEN = 16_000
# Attention's partial results, and what the tokenizer and the prefix cache note of a long text.
_WORKING_BYTES_PER_TOKEN, _MOST_WORKING_BYTES = 9000, 20_000_000
_GRAMMAR_BYTES_PER_VOCABULARY_TOKEN = 600
_LEAST_CONTEXT = 4 * PAGE_TOKENS

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", re.IGNORECASE)


def parse_limit(limit: int | str) -> int:
    """Bytes, from a number of them or from text such as "512MB" or "1.5GiB"."""
    if not (found := _SIZE.fullmatch(str(limit).strip())):
        raise ValueError(f'memory_limit must be bytes or a size such as "512MB", not {limit!r}')
    number, prefix, binary = found.groups()
    power = " KMGT".index((prefix or " ").upper())
    return int(float(number) * (1024 if binary else 1000) ** power)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB" if size > 5e5 else f"{size:,.0f} bytes"


def estimate(
    network: Network, plan: Plan, context_length: int, tensors: Iterable[Tensor]
) -> MemoryEstimate:
    parts = (
        _resident_weights(tensors, plan, context_length),
        state_bytes(plan.layout, context_length, plan.rows),
        plan.scratch_bytes(plan.rows, MOST_LOGIT_ROWS)
        + min(_WORKING_BYTES_PER_TOKEN * context_length, _MOST_WORKING_BYTES),
        INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_TOKEN * network.vocabulary_size,
    )
    return MemoryEstimate(*parts, total=sum(parts))


def _resident_weights(tensors: Iterable[Tensor], plan: Plan, context_length: int) -> int:
    operations = [operation for phase in plan.phases for operation in phase.operations]
    looked_up = {each.weights[0].name for each in operations if each.kernel == "embed"}
    looked_up -= {w.name for each in operations if each.kernel != "embed" for w in each.weights}
    looked_up -= {each.name for each in plan.weights if copied_bytes(each)}
    touched = _TABLE_BYTES_PER_TOKEN * context_length
    return sum(map(copied_bytes, plan.weights)) + sum(
        min(tensor.nbytes, touched) if tensor.mapped and tensor.name in looked_up else tensor.nbytes
        for tensor in tensors
    )


def combined(model: MemoryEstimate, draft: MemoryEstimate) -> MemoryEstimate:
    """A draft model adds all but its overhead."""
    return MemoryEstimate(
        model.weights + draft.weights,
        model.state + draft.state,
        model.scratch + draft.scratch,
        model.overhead,
        model.total + draft.total - draft.overhead,
    )


def make_room_for_grammars(pool: Pool, layout: StateLayout, vocabulary_size: int) -> None:
    """llguidance's index of the vocabulary is built on first use, at the expense of state."""
    size = _GRAMMAR_BYTES_PER_VOCABULARY_TOKEN * vocabulary_size
    if (lacking := size + state_bytes(layout, _LEAST_CONTEXT, _LEAST_CONTEXT) - pool.limit) > 0:
        raise MemoryError(
            f"schema and tools take {megabytes(size)}, for which memory_limit leaves no room. "
            f"Raise it by at least {megabytes(lacking + 5e5)}."
        )
    pool.shrink(size)


def fitting_context(
    needs: Callable[[int], MemoryEstimate], limit: int, context_length: int, *, may_shrink: bool
) -> int:
    """The longest context, up to `context_length`, that one sequence can fill within `limit`."""
    least = min(context_length, _LEAST_CONTEXT) if may_shrink else context_length
    lengths = [*range(least, context_length, PAGE_TOKENS), context_length]
    if fitting := bisect_right(lengths, limit, key=lambda length: needs(length).total):
        return lengths[fitting - 1]
    memory = needs(least)
    raise ValueError(
        f"memory_limit is {megabytes(limit)}, but a context of {least} tokens needs "
        f"{megabytes(memory.total)}: {megabytes(memory.weights)} of weights, "
        f"{megabytes(memory.state)} of state and {megabytes(memory.scratch + memory.overhead)} "
        "to run. Raise the limit, or use smaller weights, a shorter context or kv_type='Q8_0'."
    )
