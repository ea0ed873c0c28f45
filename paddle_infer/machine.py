"""How many cores and how much memory this process may use, container and job limits included."""

import math
import os
import re
import resource
from pathlib import Path

from paddle_infer.validation import check_integer

_ROOT = Path("/")
_MOST_THREADS = 256  # As in custom_ops/cpu/thread_pool.h.


def _read_words(path: Path) -> list[str]:
    try:
        return path.read_text(errors="replace").split()
    except OSError:
        return []


def _control_groups(controller: str) -> list[Path]:
    """The process's group and those above it, in both versions of cgroups. Any of them may set a limit."""
    mount = _ROOT / "sys/fs/cgroup"
    groups = [mount, mount / controller]
    for line in _read_words(_ROOT / "proc/self/cgroup"):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            own = Path(group.lstrip("/"))
            groups += [(mount / controller if controllers else mount) / level for level in (own, *own.parents)]
    return groups


def default_threads() -> int:
    """One for each physical core: two threads on one core share its vector units and gain nothing."""
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = len({"".join(_read_words(_ROOT / topology.format(cpu))) or cpu for cpu in allowed})
    for group in _control_groups("cpu"):
        quota = [w for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us") for w in _read_words(group / name)]
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return min(cores, _MOST_THREADS)


def threads_of_a_rank(threads: int, ranks: int) -> int:
    """An equal share, as the ranks wait for the slowest."""
    return max(1, threads // ranks)


def checked_threads(threads: int | None) -> int:
    return default_threads() if threads is None else check_integer("threads", threads, 1, _MOST_THREADS)


def memory_bytes() -> int:
    files = [group / name for group in _control_groups("memory") for name in ("memory.max", "memory.limit_in_bytes")]
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *(int(limit) for file in files for limit in _read_words(file) if limit.isdigit())])


def mappable_bytes() -> int | None:
    """How much more this process may map, used or not, under `ulimit -v`, `ulimit -d` or strict overcommit."""
    status, system = _kilobyte_fields("proc/self/status"), _kilobyte_fields("proc/meminfo")
    rooms = [
        limit - status.get(field, 0)
        for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData"))
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    ]
    if _read_words(_ROOT / "proc/sys/vm/overcommit_memory") == ["2"]:
        rooms.append(system["CommitLimit"] - system["Committed_AS"])
    return max(0, min(rooms)) if rooms else None


def _kilobyte_fields(path: str) -> dict[str, int]:
    """The sizes in a file of lines such as "VmSize: 120 kB", in bytes."""
    fields = re.findall(r"(\w+): (\d+) kB", " ".join(_read_words(_ROOT / path)))
    return {name: int(size) << 10 for name, size in fields}
