"""Plans of operations, and the compiled code that runs them."""

from pyengine.native import ops
from pyengine.native.executor import HAS_OPENMP, Executor
from pyengine.native.graph import Kernel, Value
from pyengine.native.kernels import PAGE_TOKENS, TARGET, WEIGHT_TYPES, all_finite, top_k
from pyengine.native.plan import Plan
from pyengine.native.state import Segment, StateKind, StateLayout

__all__ = [
    "HAS_OPENMP",
    "PAGE_TOKENS",
    "TARGET",
    "WEIGHT_TYPES",
    "Executor",
    "Kernel",
    "Plan",
    "Segment",
    "StateKind",
    "StateLayout",
    "Value",
    "all_finite",
    "ops",
    "top_k",
]
