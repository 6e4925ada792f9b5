"""The memory that a model may take when no memory_limit is given."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from pyengine.native.threads import control_groups, read_setting

# The system and other programs need some of a device, while a control group is mostly our own.
_DEVICE_SHARE = 0.8
_GROUP_SHARE = 0.9
_GROUP_LIMITS = ("memory.max", "memory.high", "memory.limit_in_bytes")  # the last is cgroup v1's


def device_budget(root: Path = Path("/")) -> int:
    """From what is installed and not from what is free, so that every load gives the same."""
    shares = [_GROUP_SHARE * limit for limit in _group_limits(root)]
    return int(min([_DEVICE_SHARE * _installed_memory(), *shares]))


def _installed_memory() -> int:
    if sys.platform == "win32":
        import ctypes

        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, then the total
        ctypes.windll.kernel32.GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _group_limits(root: Path) -> Iterator[int]:
    for folder in control_groups(root):
        for name in _GROUP_LIMITS:
            if (limit := read_setting(folder / name)).isdigit():
                yield int(limit)
