"""The default thread count: the fast physical cores that this process may really use."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

# A step waits for its slowest thread. Efficiency cores run at about half the pace of the fastest,
# while the "big" and "prime" cores of one chip differ by a quarter at most.
FAST_SHARE = 0.7


def default_threads() -> int:
    if sys.platform == "darwin":
        import subprocess

        return int(subprocess.check_output(["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]))
    if sys.platform != "linux":
        return os.cpu_count() or 1
    return usable_cores(os.sched_getaffinity(0), Path("/"))


def usable_cores(allowed: set[int], root: Path) -> int:
    """From Linux's /sys and /proc under `root`. A part of a core is not worth a thread."""
    return max(1, int(min(_fast_cores(allowed, root), _quota(root))))


def _fast_cores(allowed: set[int], root: Path) -> int:
    efficient = _cpu_list(read_setting(root / "sys/devices/cpu_atom/cpus"))  # Intel's hybrids
    capacities = {}
    for cpu in allowed - efficient or allowed:
        folder = root / f"sys/devices/system/cpu/cpu{cpu}"
        core = read_setting(folder / "topology/thread_siblings_list") or str(cpu)
        capacities[core] = int(read_setting(folder / "cpu_capacity") or 1)
    fastest = max(capacities.values())
    return sum(capacity >= FAST_SHARE * fastest for capacity in capacities.values())


def _quota(root: Path) -> float:
    """The tightest CPU quota of this process's control groups and their ancestors, in cores."""
    quotas = [math.inf]
    for folder in control_groups(root):
        version_1 = [read_setting(folder / f"cpu.cfs_{part}_us") for part in ("quota", "period")]
        quota, period = read_setting(folder / "cpu.max").split() or version_1
        if quota.isdigit():
            quotas.append(int(quota) / int(period))
    return min(quotas)


def control_groups(root: Path) -> Iterator[Path]:
    """The folders of this process's control groups, and of their ancestors."""
    for line in read_setting(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            yield root / "sys/fs/cgroup" / controllers / level


def _cpu_list(text: str) -> set[int]:
    """Such as "0-3,8"."""
    spans = [span.split("-") for span in text.split(",") if span]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def read_setting(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
