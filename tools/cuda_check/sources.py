"""The program's sources, and its build for a GPU."""

import platform
from pathlib import Path

from custom_ops.build import CUDA_KERNELS, CUDA_PLANNER, SOURCES, Toolkit, Unit, build, default_compiler, kernel_units

HERE = Path(__file__).resolve().parent
ROOT = SOURCES.parent
BUILD = ROOT / "build"
PROGRAM = BUILD / "cuda-check"
# The references are small, and take longer to optimise than to run.
FLAGS = (f"-I{ROOT}", "-O1")
CHECKS = sorted((HERE / "checks").glob("*.cc"))
STEPS = sorted((HERE / "steps").glob("*.cc"))


def host_units(checks: list[Path] = CHECKS) -> list[Unit]:
    """Those that the emulated program has too: all but the CUDA kernels, their planner and device.cc."""
    harness = [HERE / "main.cc", HERE / "numbers.cc"]
    # Whole steps need every kernel, which a program with only some of the checks does not have.
    steps = STEPS if checks == CHECKS else []
    return [Unit(source, FLAGS) for source in checks + steps + harness] + kernel_units(platform.machine())


def build_program() -> Path:
    toolkit = Toolkit()
    device = Unit(HERE / "device.cc", FLAGS + toolkit.include_flags)
    units = [*toolkit.units(CUDA_KERNELS), *map(Unit, CUDA_PLANNER), device, *host_units()]
    build(default_compiler(), units, toolkit.link_flags, PROGRAM, BUILD / "objects")
    return PROGRAM
