"""Builds and runs machine.cc."""

import json
import os
import platform
import re
import shlex
from pathlib import Path

from .environments import run_checked
from .results import Machine
from .storage import scratch_folder

# GCC's tuning for AMD avoids fusing a multiply into a running sum, and an FMA peak needs just that.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-march=native",
    "-ffp-contract=fast",
    "--param=avoid-fma-max-bits=0",
    "-pthread",
)


def measure_machine(threads: int) -> Machine:
    with scratch_folder() as scratch:
        program = Path(scratch, "machine")
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        run_checked([*compiler, *FLAGS, Path(__file__).with_suffix(".cc"), "-o", program])
        rates = json.loads(run_checked([program, str(threads)]))
    return Machine(_processor_name(), threads, **rates)


def _processor_name() -> str:
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE))
    if "cpu family" not in fields:
        return platform.machine()
    # A virtual machine's model name often hides the generation.
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
