"""Compiles the op library. It needs a C++17 compiler, Paddle's files, and for a GPU nvcc. It does not import Paddle."""

import hashlib
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

SOURCES = Path(__file__).resolve().parent
GPU_GLUE = SOURCES / "ops" / "gpu"
CUDA_KERNELS = sorted((SOURCES / "cuda").glob("*.cu"))
CUDA_PLANNER = sorted((SOURCES / "cuda").glob("*.cc"))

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
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")
_VNNI = (*_AVX512, "-mavx512vnni", "-DISA_HAS_BYTE_DOT")
_BFLOAT16 = (*_VNNI, "-mavx512bf16", "-DISA_HAS_BFLOAT16_DOT")

# For each machine: the instruction set's name, its vector layer and its flags.
_INSTRUCTION_SETS = {
    "x86_64": (
        ("avx2", "avx2", _AVX2),
        ("avx512bw", "avx512", _AVX512),
        ("avx512", "avx512", _VNNI),
        ("avx512bf16", "avx512", _BFLOAT16),
        ("amx", "avx512", (*_BFLOAT16, "-DISA_HAS_AMX")),
    ),
    "aarch64": (("neon", "neon", ("-march=armv8.2-a+dotprod",)),),
}

# The oldest of each generation, whose code the later ones run. Tensor cores take bfloat16 from the first on.
_CUDA_ARCHITECTURES = (80, 90, 100, 120)
_REINSTALL = "reinstall paddle-infer with `pip install --force-reinstall --no-deps --no-cache-dir`"


class BuildError(Exception):
    """The compiler failed."""

    def cause(self) -> str:
        """The line of its output that tells the most."""
        command, *output = str(self).strip().splitlines()
        errors = (line for line in output if re.search(r"error\b.*:|fatal|undefined ref", line))
        return next(errors, output[-1] if output else command).strip().rstrip(".")[-300:]


@dataclass(frozen=True)
class Unit:
    """One run of the compiler."""

    source: Path
    flags: tuple[str, ...] = ()
    compiler: tuple[str, ...] = ()  # In place of the C++ compiler and FLAGS.


class Toolkit:
    """The CUDA toolkit of the nvcc in $CUDA_HOME, on the PATH or in the usual place."""

    def __init__(self) -> None:
        home = os.environ.get("CUDA_HOME")
        nvcc = (home and shutil.which(f"{home}/bin/nvcc")) or shutil.which("nvcc")
        if not (nvcc := nvcc or shutil.which("/usr/local/cuda/bin/nvcc")):
            raise BuildError("nvcc is neither on the PATH nor in CUDA_HOME")
        # nvcc takes the name of one program, so not a compiler with a launcher or with flags.
        host = default_compiler()
        self._nvcc = (nvcc, *(["-ccbin", *host] if len(host) == 1 else []))
        plan = _output_of([*self._nvcc, "--dryrun", "any.cu"])
        includes, libraries = (
            shlex.split(" ".join(re.findall(rf"^#\$ {name}=(.*)", plan, re.MULTILINE)))
            for name in ("(?:SYSTEM_)?INCLUDES", "LIBRARIES")
        )
        self.include_flags = tuple(includes)
        # A private copy of the runtime, so that it need not be Paddle's release. They share the driver's streams.
        self.link_flags = (*libraries, "-lcudart_static", "-ldl", "-lrt", "-Wl,--exclude-libs,ALL")

    def architectures(self) -> list[int]:
        known = [int(number) for number in re.findall(r"sm_(\d+)", _output_of([*self._nvcc, "--list-gpu-code"]))]
        usable = sorted({number for number in known if number >= _CUDA_ARCHITECTURES[0]})
        setting = os.environ.get("PADDLE_INFER_CUDA_ARCHS", "")
        if not (words := re.findall(r"[^\s,;]+", setting.replace(".", "").replace("sm_", ""))):
            return [number for number in _CUDA_ARCHITECTURES if number in usable]
        if not set(words) <= set(map(str, usable)):
            raise BuildError(f"PADDLE_INFER_CUDA_ARCHS is {setting!r}, but must list some of {usable}")
        return sorted(set(map(int, words)))

    def units(self, sources: Sequence[Path]) -> list[Unit]:
        """Machine code for each architecture, and the oldest one's PTX, which the driver compiles for any later GPU."""
        numbers = self.architectures()
        codes = ",".join([*(f"sm_{number}" for number in numbers), f"compute_{numbers[0]}"])
        flags = ("-std=c++17", "-O2", "-Xcompiler=-fPIC,-fvisibility=hidden", "-Xptxas=-v")
        return [
            Unit(source, (*flags, f"-arch=compute_{numbers[0]}", f"-code={codes}"), self._nvcc) for source in sources
        ]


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
    include = (paddle / "include").resolve()
    return ("-DPADDLE_NO_PYTHON", f"-isystem{include}", f"-isystem{include / 'third_party'}")


def glue_units(paddle: Path) -> list[Unit]:
    """The ops, which are the same with any device."""
    return [Unit(source, glue_flags(paddle)) for source in sorted((SOURCES / "ops").glob("*.cc"))]


def gpu_glue_units(paddle: Path) -> list[Unit]:
    """The ops that have no CPU kernel, and what ops keep on a GPU."""
    sources = [*sorted(GPU_GLUE.glob("*_ops.cc")), GPU_GLUE / "lasting.cc", GPU_GLUE / "settings.cc"]
    return [Unit(source, glue_flags(paddle)) for source in sources]


def library_link_flags(paddle: Path) -> list[str]:
    # No run path: by the time the library loads, Paddle has loaded these, wherever it is installed.
    paddle_libraries = [f"-l:{path.name}" for name in ("phi", "phi_core", "phi_gpu", "common")
                        for path in (paddle / "libs").glob(f"lib{name}.so")]  # fmt: skip
    return ["-shared", f"-L{paddle / 'libs'}", *paddle_libraries]


def build_library(paddle: Path, library: Path, objects: Path, why_no_cuda: str = "Paddle had no GPU support") -> None:
    """Builds `library`, with the CPU ops alone, against the Paddle package in the folder `paddle`."""
    problem = f"The CUDA kernels were not built when paddle-infer was installed: {why_no_cuda}. "
    problem += f"To build them, install paddlepaddle-gpu and the CUDA toolkit, and {_REINSTALL}."
    units = [*glue_units(paddle), Unit(GPU_GLUE / "absent.cc", glue_flags(paddle)), *kernel_units(platform.machine())]
    units.append(Unit(GPU_GLUE / "no_probe.cc", (f"-DCUDA_PROBLEM={json.dumps(problem, ensure_ascii=False)}",)))
    build(default_compiler(), units, library_link_flags(paddle), library, objects)


def build_cuda_library(paddle: Path, library: Path, objects: Path) -> None:
    """The same with the CUDA ops too, against paddlepaddle-gpu."""
    toolkit = Toolkit()
    device = Unit(GPU_GLUE / "device.cc", (*glue_flags(paddle), "-DPADDLE_WITH_CUDA", *toolkit.include_flags))
    units = [*toolkit.units([*CUDA_KERNELS, GPU_GLUE / "probe.cu"]), *map(Unit, CUDA_PLANNER), device]
    units += [*glue_units(paddle), *gpu_glue_units(paddle), *kernel_units(platform.machine())]
    # A symbol that this Paddle lacks must fail now. At load time it would take the CPU ops with it.
    link_flags = [*library_link_flags(paddle), *toolkit.link_flags, "-Wl,-z,defs"]
    build(default_compiler(), units, link_flags, library, objects)


def build_gpu_paddle_library(paddle: Path, library: Path, objects: Path) -> BuildError | None:
    """If the CUDA ops fail to build, returns why. The library then has the CPU ops, and can tell the reason."""
    try:
        return build_cuda_library(paddle, library, objects)
    except BuildError as error:
        build_library(paddle, library, objects, error.cause())
        return error


def build(
    compiler: Sequence[str], units: Sequence[Unit], link_flags: Sequence[str], output: Path, objects: Path
) -> None:
    output.parent.mkdir(parents=True, exist_ok=True)
    _run([*compiler, "-pthread", *map(str, compile_units(compiler, units, objects)), *link_flags], output)


def compile_units(compiler: Sequence[str], units: Sequence[Unit], objects: Path) -> list[Path]:
    """Compiles those whose object is not yet in the folder `objects`. A .log beside each has its messages."""
    objects.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda unit: _compile(compiler, unit, objects), units))


def _compile(compiler: Sequence[str], unit: Unit, objects: Path) -> Path:
    import fcntl  # setup.py reads this file on systems that have none.

    command = [*(unit.compiler or (*compiler, *FLAGS)), f"-I{SOURCES}", *unit.flags, str(unit.source)]
    preprocessed = subprocess.run([*command, "-E"], capture_output=True, check=False).stdout
    digest = hashlib.sha256(shlex.join(command).encode() + preprocessed).hexdigest()[:16]
    target = objects / f"{unit.source.stem}-{digest}.o"
    with target.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another process may be compiling the same object.
        if not target.exists():
            target.with_suffix(".log").write_text(_run([*command, "-c"], target))
    return target


def _run(command: list[str], output: Path) -> str:
    partial = output.with_name(f"{output.name}.{os.getpid()}.partial")
    messages = _output_of([*command, "-o", str(partial)])
    partial.replace(output)
    return messages


def _output_of(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise BuildError(f"{command[0]} does not run ({error})") from None
    if result.returncode:
        output = result.stdout + result.stderr or f"{command[0]} ended with status {result.returncode} and no message"
        raise BuildError(f"{shlex.join(command)}\n{output}")
    return result.stdout + result.stderr
