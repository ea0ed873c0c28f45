"""How many cores and how much memory this process may use, container limits included."""

import math
import os
from pathlib import Path


def _read_words(path: str) -> list[str]:
    try:
        return Path(path).read_text().split()
    except OSError:
        return []


def default_threads() -> int:
    """One for each physical core: two threads on one core share its vector units and gain nothing."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({"".join(_read_words(topology.format(cpu))) or cpu for cpu in allowed})
    quota = _read_words("/sys/fs/cgroup/cpu.max") or [
        *_read_words("/sys/fs/cgroup/cpu/cpu.cfs_quota_us"),
        *_read_words("/sys/fs/cgroup/cpu/cpu.cfs_period_us"),
    ]
    if len(quota) == 2 and quota[0].isdigit():
        return min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def memory_bytes() -> int:
    limits = _read_words("/sys/fs/cgroup/memory.max") + _read_words("/sys/fs/cgroup/memory/memory.limit_in_bytes")
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for limit in limits if limit.isdigit())])
