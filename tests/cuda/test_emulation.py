"""The emulation must catch what would go wrong on a GPU."""

import subprocess

import pytest

from custom_ops.build import SOURCES, Unit
from tests.cuda.emulated import HERE, build_sanitized

# For each program of faults.cu, what each of its faults must print.
REPORTS = {
    "threads": {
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
        "tall-grid": "invalid configuration",
        "default-stream": "invalid stream",
    },
    "copies": {
        "missing-wait": "wrong result",
        "group-left-open": "wrong result",
        "missing-commit": "wrong result",
        "missing-barrier": "wrong result",
        "missing-last-barrier": "wrong result",
        "never-finished": "ends without waiting",
        "unwritten-shared": "wrong result",
        "misaligned-target": "target of an asynchronous copy is not aligned",
        "misaligned-source": "source of an asynchronous copy is not aligned",
        "global-target": "not in shared memory",
        "changed-source": "source of an asynchronous copy changed",
        "written-target": "target of an asynchronous copy was written",
        "source-overrun": "heap-buffer-overflow",
        "shared-overrun": "heap-buffer-overflow",
    },
    "shared-limits": {
        "limit-not-raised": "invalid argument",
        "above-own-limit": "invalid argument",
        "too-much": "invalid argument",
        "overrun": "heap-buffer-overflow",
    },
    "tensor-cores": {
        "missing-warp-barrier": "wrong result",
        "misaligned-row": "ldmatrix is not aligned",
        "global-row": "ldmatrix is not in shared memory",
        "divergent-mma": "divergent warp",
        "absent-lane": "deadlock",
    },
    "graphs": {
        "sync": "not permitted when stream is capturing",
        "other-stream": "not permitted when stream is capturing",
        "ignored-sync": "previous error during capture",
        "freed-buffer": "heap-use-after-free",
    },
    "cublas": {
        "short-stride": "cublasGemmEx failed with status 7",
        "mixed-types": "cublasGemmEx failed with status 15",
        "misaligned-workspace": "workspace is refused",
        "input-in-workspace": "wrong result",
        "output-overrun": "heap-buffer-overflow",
        "first-use-in-capture": "cublasCreate_v2 failed",
    },
}


@pytest.fixture(scope="module")
def run():
    cuda = SOURCES / "cuda"
    executable = build_sanitized("cuda-faults", [HERE / "faults.cu", cuda / "runtime.cu"], [Unit(cuda / "blas.cc")])
    quickly = {"ASAN_OPTIONS": "symbolize=0", "UBSAN_OPTIONS": "symbolize=0"}

    def run(program, fault="none", **variables):
        command = [executable, program, fault]
        return subprocess.run(command, env=quickly | variables, capture_output=True, text=True, check=False)

    return run


@pytest.mark.parametrize("program", REPORTS)
def test_a_sound_program_gives_the_right_result(run, program):
    result = run(program)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(("program", "fault"), [(program, fault) for program in REPORTS for fault in REPORTS[program]])
def test_a_fault_is_reported(run, program, fault):
    result = run(program, fault)
    assert REPORTS[program][fault] in result.stderr
    assert result.returncode != 0


@pytest.mark.parametrize(
    ("program", "fault", "report"),
    [("tensor-cores", "mma", "wrong result"), ("graphs", "capture", "error during capture")],
)
def test_the_environment_can_break_the_card(run, program, fault, report):
    assert report in run(program, CUDA_EMULATION_FAULT=fault).stderr
