"""The program's parts that are the same for a GPU and for the emulation."""

import platform
from pathlib import Path

from custom_ops.build import SOURCES, Unit, kernel_units

HERE = Path(__file__).resolve().parent
ROOT = SOURCES.parent
BUILD = ROOT / "build"
# The references are small, and take longer to optimise than to run.
FLAGS = (f"-I{ROOT}", "-O1")
CHECKS = sorted((HERE / "checks").glob("*.cc"))


def host_units(checks: list[Path] = CHECKS) -> list[Unit]:
    """All but the CUDA kernels, their planner and device.cc."""
    harness = [HERE / "main.cc", HERE / "numbers.cc"]
    return [Unit(source, FLAGS) for source in checks + harness] + kernel_units(platform.machine())
