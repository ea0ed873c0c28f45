"""Compiles the op library. It needs a C++17 compiler and Paddle's files, but does not import Paddle."""

import hashlib
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent

# Contraction is off so that only the multiply-adds written as such are fused, in every tile shape alike.
FLAGS = (
    "-std=c++17",
    "-O2",
    "-fPIC",
    "-pthread",
    "-fvisibility=hidden",
    "-ffp-contract=off",
    "-fno-math-errno",
)

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mavx512vnni")

# For each machine: the instruction set's name, its vector layer and its flags.
_INSTRUCTION_SETS = {
    "x86_64": (
        ("avx2", "avx2", _AVX2),
        ("avx512", "avx512", _AVX512),
        ("avx512bf16", "avx512", (*_AVX512, "-mavx512bf16", "-DISA_HAS_BFLOAT16_DOT")),
    ),
    "aarch64": (("neon", "neon", ("-march=armv8.2-a+dotprod",)),),
}


class BuildError(Exception):
    """The compiler failed."""


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    flags: tuple[str, ...] = ()


def default_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def kernel_units(machine: str) -> list[Unit]:
    """Everything that needs no Paddle header."""
    table = SOURCES / "cpu" / "kernels" / "table.cc"
    instruction_sets = [("generic", "generic", ()), *_INSTRUCTION_SETS.get(machine, ())]
    return [Unit(source) for source in sorted((SOURCES / "cpu").glob("*.cc"))] + [
        Unit(table, (f"-DISA={name}", f'-DISA_HEADER="cpu/simd/{layer}.h"', *flags))
        for name, layer, flags in instruction_sets
    ]


def glue_flags(paddle: Path) -> tuple[str, ...]:
    include = paddle / "include"
    return ("-DPADDLE_NO_PYTHON", f"-isystem{include}", f"-isystem{include / 'third_party'}")


def glue_units(paddle: Path) -> list[Unit]:
    """The ops, which are the same with any device."""
    return [Unit(source, glue_flags(paddle)) for source in sorted((SOURCES / "ops").glob("*.cc"))]


def gpu_glue_units(paddle: Path) -> list[Unit]:
    """The ops that have no CPU kernel."""
    return [Unit(source, glue_flags(paddle)) for source in sorted((SOURCES / "ops" / "gpu").glob("*_ops.cc"))]


def library_link_flags(paddle: Path) -> list[str]:
    # No run path: by the time the library loads, Paddle has loaded these, wherever it is installed.
    paddle_libraries = [f"-l:{path.name}" for name in ("phi", "phi_core", "common")
                        for path in (paddle / "libs").glob(f"lib{name}.so")]  # fmt: skip
    return ["-shared", f"-L{paddle / 'libs'}", *paddle_libraries]


def build_library(paddle: Path, library: Path, objects: Path) -> None:
    """Builds `library` against the Paddle package in the folder `paddle`."""
    device = Unit(SOURCES / "ops" / "gpu" / "absent.cc", glue_flags(paddle))
    units = [*glue_units(paddle), device, *kernel_units(platform.machine())]
    build(default_compiler(), units, library_link_flags(paddle), library, objects)


def build(
    compiler: Sequence[str], units: Sequence[Unit], link_flags: Sequence[str], output: Path, objects: Path
) -> None:
    """Compiles the units whose object is not yet in the folder `objects`, and links `output`."""
    objects.mkdir(parents=True, exist_ok=True)
    output.parent.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = list(pool.map(lambda unit: _compile(compiler, unit, objects), units))
    _run([*compiler, "-pthread", *map(str, compiled), *link_flags], output)


def _compile(compiler: Sequence[str], unit: Unit, objects: Path) -> Path:
    command = [*compiler, *FLAGS, f"-I{SOURCES}", *unit.flags, str(unit.source)]
    preprocessed = subprocess.run([*command, "-E"], capture_output=True, check=False).stdout
    digest = hashlib.sha256(shlex.join(command).encode() + preprocessed).hexdigest()[:16]
    target = objects / f"{unit.source.stem}-{digest}.o"
    if not target.exists():
        _run([*command, "-c"], target)
    return target


def _run(command: list[str], output: Path) -> None:
    partial = output.with_name(f"{output.name}.{os.getpid()}.partial")
    result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, check=False)
    if result.returncode:
        raise BuildError(f"{shlex.join(command)}\n{result.stderr}")
    partial.replace(output)
