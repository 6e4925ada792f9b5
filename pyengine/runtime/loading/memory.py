"""How much memory a model takes."""

from __future__ import annotations

import re
from collections.abc import Iterable

from pyengine.architectures import Network
from pyengine.checkpoints import Tensor
from pyengine.native import Kernel, Plan
from pyengine.native.weights import copied_bytes
from pyengine.runtime.calls.budget import allowance, sequence_scratch
from pyengine.runtime.info import MemoryEstimate
from pyengine.runtime.runner import MOST_LOGIT_ROWS
from pyengine.runtime.state import state_bytes

# Resident sizes, measured on Linux.
INTERPRETER_BYTES = 42_000_000  # Python with NumPy, Jinja and pyengine
_BYTES_PER_VOCABULARY_TOKEN = 280
# A token reads one row of a table. The system maps its neighbours too, but tokens repeat.
_TABLE_BYTES_PER_TOKEN = 16_000

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?", re.IGNORECASE)


def parse_size(name: str, size: int | str) -> int:
    """Bytes, from a number of them or from text such as "512MB" or "1.5GiB"."""
    if not (found := _SIZE.fullmatch(str(size).strip())):
        raise ValueError(f'{name} must be bytes or a size such as "512MB", not {size!r}')
    number, prefix, binary = found.groups()
    power = " KMGT".index((prefix or " ").upper())
    return int(float(number) * (1024 if binary else 1000) ** power)


def estimate(
    network: Network, plan: Plan, context_length: int, tensors: Iterable[Tensor]
) -> MemoryEstimate:
    weights = _resident_weights(tensors, plan, context_length)
    state = state_bytes(plan.layout, context_length, plan.rows)
    rows = network.step_rows(context_length) if plan.bidirectional else plan.rows
    scratch = plan.scratch_bytes(rows, MOST_LOGIT_ROWS) + allowance(context_length)
    scratch += sequence_scratch(context_length)
    overhead = INTERPRETER_BYTES + _BYTES_PER_VOCABULARY_TOKEN * network.vocabulary_size
    return MemoryEstimate(weights, state, scratch, overhead, weights + state + scratch + overhead)


def _resident_weights(tensors: Iterable[Tensor], plan: Plan, context_length: int) -> int:
    """All of each tensor, but of a mapped embedding table only the rows that a context reads."""
    operations = [operation for phase in plan.phases for operation in phase.operations]
    looked_up = {each.weights[0].name for each in operations if each.kernel is Kernel.EMBED}
    looked_up -= {
        w.name for each in operations if each.kernel is not Kernel.EMBED for w in each.weights
    }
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
