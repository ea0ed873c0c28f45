"""The emulation must catch what would go wrong on a GPU."""

import subprocess

import pytest

from tests.cuda.emulated import HERE, build_sanitized

REPORTS = {
    "none": "",
    "early-exit": "deadlock",
    "divergent-barrier": "divergent barrier",
    "divergent-shuffle": "divergent warp",
    "missing-barrier": "wrong result",
    "missing-warp-barrier": "wrong result",
    "unwritten-shared": "wrong result",
    "unwritten-output": "wrong result",
    "shared-overrun": "global-buffer-overflow",
    "global-overrun": "heap-buffer-overflow",
    "host-read": "use-after-poison",
    "misaligned-vector": "misaligned address",
    "misaligned-fragment": "aligned to 32 bytes",
    "tall-grid": "invalid configuration",
    "default-stream": "stream",
}


@pytest.fixture(scope="module")
def program():
    return build_sanitized("cuda-faults", [HERE / "faults.cu"])


@pytest.mark.parametrize("fault", REPORTS)
def test_a_fault_is_reported(program, fault):
    quickly = {"ASAN_OPTIONS": "symbolize=0", "UBSAN_OPTIONS": "symbolize=0"}
    result = subprocess.run([program, fault], env=quickly, capture_output=True, text=True, check=False)
    assert REPORTS[fault] in result.stderr
    assert (result.returncode == 0) == (fault == "none"), result.stderr
