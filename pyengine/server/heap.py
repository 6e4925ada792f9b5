"""Making glibc give back freed memory, which would otherwise come to the size of a small model."""

import ctypes
import platform

_M_ARENA_MAX = -8
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def share_among_threads() -> None:
    """By default each thread has a heap of its own, and keeps the most that it ever needed.

    Threads here seldom allocate at once: Python's take turns, and the kernels' allocate nothing.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def trim() -> None:
    if _GLIBC:
        _GLIBC.malloc_trim(0)
