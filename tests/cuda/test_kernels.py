"""Runs tools/cuda_check on the emulation, under AddressSanitizer. Its timings run once, on small sizes."""

import re
import subprocess

import pytest

from tests.cuda.emulated import build_check_program
from tools.cuda_check.sources import CHECKS

NAMES = sorted({name for file in CHECKS for name in re.findall(r"KERNEL_\w+\((\w+)\)", file.read_text())})


@pytest.fixture(scope="module")
def program():
    return build_check_program()


def test_kernels_match_their_references(program):
    result = subprocess.run([program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert NAMES and sorted(set(re.findall(r"^(?:check|time) (\w+)$", result.stdout, re.MULTILINE))) == NAMES


def test_a_name_that_selects_nothing_is_refused(program):
    result = subprocess.run([program, "nonesuch"], capture_output=True, text=True, check=False)
    assert result.returncode == 2 and "no name matches" in result.stderr
