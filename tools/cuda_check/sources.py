"""The program's sources, and its build for a GPU."""

import platform
from pathlib import Path

from custom_ops.build import CUDA_KERNELS, CUDA_PLANNER, SOURCES, Toolkit, Unit, build, default_compiler, kernel_units

HERE = Path(__file__).resolve().parent
ROOT = SOURCES.parent
BUILD = ROOT / "build"
# The references are small, and take longer to optimise than to run.
FLAGS = (f"-I{ROOT}", "-O1")
CHECKS = sorted((HERE / "checks").glob("*.cc"))


def host_units(checks: list[Path] = CHECKS) -> list[Unit]:
    """Those that the emulated program has too: all but the CUDA kernels, their planner and device.cc."""
    harness = [HERE / "main.cc", HERE / "numbers.cc"]
    return [Unit(source, FLAGS) for source in checks + harness] + kernel_units(platform.machine())


def build_program() -> Path:
    toolkit = Toolkit()
    device = Unit(HERE / "device.cc", FLAGS + toolkit.include_flags)
    units = [*toolkit.units(CUDA_KERNELS), *map(Unit, CUDA_PLANNER), device, *host_units()]
    build(default_compiler(), units, toolkit.link_flags, BUILD / "cuda-check", BUILD / "objects")
    return BUILD / "cuda-check"
