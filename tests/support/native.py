"""Runs small graphs on the native executor, with nothing above it."""

import ctypes
import mmap
from typing import NamedTuple

import numpy as np

from pyengine.native import Executor, Plan, Segment
from pyengine.native.graph import Kernel, Operation


class Matrix(NamedTuple):
    name: str
    dtype: str
    shape: tuple
    data: np.ndarray


def float_matrix(values, name="weights"):
    values = np.ascontiguousarray(values, np.float32)
    return Matrix(name, "F32", values.shape, values.view(np.uint8).ravel())


def given(width):
    """A value that the test supplies."""
    return Operation(Kernel.INPUT, (), width).result


def before_guard_page(data):
    """A copy of `data` whose next byte cannot be read."""
    if not hasattr(mmap, "PROT_READ"):
        return data
    end = -(-data.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    guard = ctypes.c_void_p(memory.ctypes.data + end)
    assert ctypes.CDLL(None).mprotect(guard, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    memory[end - data.nbytes : end] = data
    return memory[end - data.nbytes : end]


class State:
    """One sequence's memory. Unwritten pages hold NaNs, which must never reach a result."""

    def __init__(self, layout):
        self.layout = layout
        self.position = 0
        self.blocks = {kind: [] for kind in layout.block_bytes}

    def advance(self, tokens, wanted=None, **fields):
        start = self.position
        self.position += len(tokens)
        for kind, size in self.layout.block_bytes.items():
            used = kind.blocks_used(start, self.position)
            blocks = self.blocks[kind]
            while len(blocks) < used.stop:
                blocks.append(np.full(size, 0xFF if kind.paged else 0, np.uint8))
            blocks[: used.start] = [None] * used.start
        wanted = len(tokens) if wanted is None else wanted
        return Segment(tokens, start, wanted, self.blocks, **fields)


def evaluate(output, feeds, *, tokens=None, target=None, threads=1, chunk=128, kv_type="F16"):
    """`output` for each token of one sequence. `feeds` maps given values to their rows."""
    plan = Plan([output], inputs=list(feeds), kv_type=kv_type, rows=chunk)
    executor, state = Executor(plan, threads, target), State(plan.layout)
    tokens = [0] * len(next(iter(feeds.values()))) if tokens is None else tokens
    results = []
    for first in range(0, len(tokens), chunk):
        segment = state.advance(tokens[first : first + chunk])
        [result] = executor.step([segment], [x[first : first + chunk] for x in feeds.values()])
        results.append(result.copy())
    return np.concatenate(results)
