"""Builds the C++ checks in this folder and runs them on every instruction set, emulated where need be."""

import functools
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from custom_ops.build import SOURCES, Unit, build, default_compiler, kernel_units
from paddle_infer.ops.library import load_library

HERE = Path(__file__).parent
BUILD = SOURCES.parent / "build"
CHECKS = [Unit(source) for source in sorted(HERE.glob("*.cc"))]
# Set it to emulate even what this processor has, which tests the emulation.
ALWAYS_EMULATE = "PADDLE_INFER_TEST_EMULATE" in os.environ
# For emulated instructions, inlining the unrolled tiles takes far longer than it saves.
QUICK = ("-Og", "-fno-inline", "-Dalways_inline=")


def tool(name):
    return shutil.which(name) or pytest.skip(f"{name} is not installed")


@functools.cache
def program_for(machine):
    program = BUILD / f"kernel-checks-{machine}"
    compiler = default_compiler() if machine == platform.machine() else [tool(f"{machine}-linux-gnu-g++")]
    build(compiler, CHECKS + kernel_units(machine), ["-static"], program, BUILD / "objects")
    return program


def emulated_avx512_program(name):
    program = BUILD / f"kernel-checks-emulated-{name}"
    flags = (f"-DISA={name}", '-DISA_HEADER="cpu/simd/avx512.h"', f"-I{HERE / 'emulated'}", "-Wno-psabi", *QUICK)
    flags += ("-DISA_HAS_BYTE_DOT",) if name != "avx512bw" else ()
    flags += ("-DISA_HAS_BFLOAT16_DOT",) if name in ("avx512bf16", "amx") else ()
    flags += ("-DISA_HAS_AMX",) if name == "amx" else ()
    planning = [unit for unit in kernel_units("") if not unit.flags and unit.source.name != "dispatch.cc"]
    kernels = [Unit(SOURCES / "cpu/kernels/table.cc", flags), Unit(HERE / "emulated/dispatch.cc", flags)]
    build(default_compiler(), CHECKS + planning + kernels, [], program, BUILD / "objects")
    return program


def assert_checks_hold(command, expected, setting=""):
    environment = os.environ | {"PADDLE_INFER_ISA": setting}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.startswith(f"{expected} held ")


@pytest.mark.parametrize("name", ["generic", "avx2", "avx512bw", "avx512", "avx512bf16", "amx", "neon"])
def test_kernels_match_slow_ones(name):
    supported = load_library().paddle_infer_supported_instruction_sets().decode().split()
    if name == "generic" or (name in supported and not ALWAYS_EMULATE):
        command = [program_for(platform.machine())]
    elif name.startswith(("avx512", "amx")):
        command = [emulated_avx512_program(name)]
    else:
        machine = "aarch64" if name == "neon" else "x86_64"
        command = [tool(f"qemu-{machine}"), "-cpu", "max", program_for(machine)]
    assert_checks_hold(command, name, setting=name)


@pytest.mark.parametrize(
    ("machine", "processor", "expected"),
    [("x86_64", "Nehalem", "generic"), ("x86_64", "Haswell", "avx2"), ("aarch64", "cortex-a53", "generic")],
)
def test_an_older_processor_gets_only_instructions_that_it_has(machine, processor, expected):
    # The test above runs the x86 kernels in full, but not the generic ones on Arm.
    options = ["--brief"] if machine == "x86_64" else []
    assert_checks_hold([tool(f"qemu-{machine}"), "-cpu", processor, program_for(machine), *options], expected)
