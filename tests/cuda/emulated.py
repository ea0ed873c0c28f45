"""Builds the CUDA sources against the emulation in ./emulation. To build and run the checks by hand:

python -m tests.cuda.emulated [--only STEM,STEM] [ARGUMENTS OF THE PROGRAM]
"""

import argparse
import importlib.util
import platform
import subprocess
import sys
from pathlib import Path

from custom_ops import build
from custom_ops.build import CUDA_KERNELS, CUDA_PLANNER, Unit
from tools.cuda_check import sources

HERE = Path(__file__).resolve().parent
EMULATION = HERE / "emulation"
OBJECTS = sources.BUILD / "objects"

FLAGS = ("-xc++", f"-I{EMULATION}", "-O1", "-fno-strict-aliasing", "-fdata-sections")
SANITIZERS = (
    "-fsanitize=address,alignment,bounds,signed-integer-overflow,shift-exponent,integer-divide-by-zero",
    "-fno-sanitize-recover=all",
    "-fno-sanitize-address-use-after-scope",
    "-g1",
)
HOT = ("cublas", "tensor_cores", "warp")
RUNTIME = [Unit(source, ("-O3",) if source.stem in HOT else ()) for source in sorted(EMULATION.glob("*.cc"))]
# The emulation has a cuBLAS of its own.
PLANNER = [source for source in CUDA_PLANNER if source.stem != "blas_library"]
# What every choice of kernels needs.
BASICS = ("blas.", "card.", "runtime.")
LINK_FLAGS = (f"-Wl,-T,{EMULATION / 'shared.ld'}",)


def paddle_folder():
    return Path(importlib.util.find_spec("paddle").origin).parent


def build_sanitized(name, kernels, others=()):
    """A program in which the sources `kernels` run under the sanitizers."""
    units = [Unit(source, FLAGS + SANITIZERS) for source in kernels] + RUNTIME + list(others)
    build.build(build.default_compiler(), units, LINK_FLAGS + SANITIZERS, sources.BUILD / name, OBJECTS)
    return sources.BUILD / name


def build_check_program(only=()):
    """tools/cuda_check, of all kernels and checks, or of the files whose names start with one of `only`."""

    def chosen(files):
        return [file for file in files if file.name.startswith((*only, *BASICS) if only else "")]

    device = Unit(sources.HERE / "device.cc", (*sources.FLAGS, f"-I{EMULATION}"))
    others = [device, *map(Unit, chosen(PLANNER)), *sources.host_units(chosen(sources.CHECKS))]
    return build_sanitized("-".join(["cuda-check-emulated", *only]), chosen(CUDA_KERNELS), others)


def build_emulated_library():
    """The op library, with CPU tensors for device memory. It cannot share a process with the real one."""
    from paddle import __version__  # The check program builds without Paddle.

    paddle = paddle_folder()
    library = sources.BUILD / "emulated" / f"libpaddle_infer_ops-{__version__}.so"
    units = build.glue_units(paddle) + build.gpu_glue_units(paddle)
    units += [Unit(HERE / "emulated_device.cc", build.glue_flags(paddle))]
    units += [Unit(build.GPU_GLUE / "no_probe.cc", ("-DCUDA_PROBLEM=nullptr",))]
    units += [Unit(source, FLAGS) for source in CUDA_KERNELS] + RUNTIME
    units += [*map(Unit, PLANNER), *build.kernel_units(platform.machine())]
    build.build(build.default_compiler(), units, [*LINK_FLAGS, *build.library_link_flags(paddle)], library, OBJECTS)
    return library


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--only", type=lambda stems: stems.split(","), default=())
    options, arguments = parser.parse_known_args()
    try:
        sys.exit(subprocess.call([build_check_program(options.only), *arguments]))
    except build.BuildError as error:
        sys.exit(str(error))
