import os
import resource

import pytest

from paddle_infer import machine


@pytest.fixture
def describe(tmp_path, monkeypatch):
    """Writes the system files of a machine with 4 cores of 2 threads each, and then the given ones."""
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }

    def write(group, limits):
        files = siblings | {"proc/self/cgroup": group} | {f"sys/fs/cgroup/{name}": v for name, v in limits.items()}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


@pytest.mark.parametrize(
    ("group", "limits", "threads"),
    [
        ("0::/", {}, 4),
        ("0::/", {"cpu.max": "max 100000"}, 4),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/", {"cpu.max": "900000 100000"}, 4),
        ("0::/jobs/7", {"jobs/cpu.max": "20000 100000", "jobs/7/cpu.max": "max 100000"}, 1),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": -1, "cpu/cpu.cfs_period_us": 100000}, 4),
        ("3:cpu,cpuacct:/job", {"cpu/job/cpu.cfs_quota_us": 300000, "cpu/job/cpu.cfs_period_us": 100000}, 3),
    ],
)
def test_threads_are_physical_cores_within_the_quota(describe, group, limits, threads):
    describe(group, limits)
    assert machine.default_threads() == threads


@pytest.mark.parametrize(
    ("group", "limits"),
    [
        ("0::/", {"memory.max": 1000}),
        ("0::/jobs/7", {"jobs/memory.max": 1000, "jobs/7/memory.max": "max", "other/memory.max": 5}),
        ("4:memory:/job", {"memory/memory.limit_in_bytes": 2**63, "memory/job/memory.limit_in_bytes": 1000}),
    ],
)
def test_memory_is_the_tightest_limit(describe, group, limits):
    describe(group, limits)
    assert machine.memory_bytes() == 1000


@pytest.mark.parametrize(("policy", "room"), [(0, None), (2, 300 << 10)])
def test_strict_overcommit_limits_what_can_be_mapped(tmp_path, monkeypatch, policy, room):
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (resource.RLIM_INFINITY,) * 2)
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text(f"{policy}\n")
    (tmp_path / "proc/meminfo").write_text("MemTotal:  900 kB\nCommitLimit:   500 kB\nCommitted_AS:  200 kB\n")
    assert machine.mappable_bytes() == room
