"""Builds build/cuda-check with nvcc, and runs it. It needs no Paddle and no other package."""

import argparse
import subprocess
import sys
from pathlib import Path

from custom_ops.build import BuildError
from tools.cuda_check.libraries import environment
from tools.cuda_check.sources import PROGRAM, build_program
from tools.cuda_check.step_report import report_steps

MODES = """\
With no mode, it compares each kernel with a reference on the CPU, and then times it. WORDS are parts of names.

--steps runs whole steps of the real stack, head included, with random weights: decoding after 512 tokens at 1 to
128 rows, and prefills of 512 and 4096 tokens. Each is compared through two layers with the CPU ops, and then timed
through all layers (the median of 9, launches included). The table sets it beside the card's limit, from the measured
speeds of a copy and of cuBLAS, and beside plain Torch as a CUDA graph, if Torch with CUDA is installed.
WORDS choose among the shapes 135M, 1B, phi and 8B, and among the formats bfloat16, int8, int4 and uint4.

--plans times each way to do those shapes' quantised products and their attention, with a cold cache, and compares
its result with the plain way's. It marks the fastest plan and the planner's choice, and ends with a summary.
WORDS choose among the shapes, and among int8, int4, uint4 and attention.

What does not fit the card's free memory is skipped, with a line that says so. cuBLAS is looked for on
LD_LIBRARY_PATH, in an installed nvidia-cublas wheel, and then in the system's folders.

The exit status is 1 if a check failed, and 2 if the program could not run. A missed target does not change it.

examples:
  python3 -m tools.cuda_check --build-only              # needs nvcc, but no card
  python3 -m tools.cuda_check --no-build --steps        # needs a card and build/cuda-check, but no nvcc
  python3 -m tools.cuda_check --plans 8B int4
  python3 -m tools.cuda_check --timings attention
"""


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 -m tools.cuda_check",
        description=__doc__,
        epilog=MODES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("words", nargs="*", metavar="WORDS", help="what to run; all, if there are none")
    modes = parser.add_mutually_exclusive_group()
    for flag, purpose in {
        "--checks": "only check the kernels",
        "--timings": "only time the kernels",
        "--steps": "check and time whole steps",
        "--plans": "check and time every plan of the products and of attention",
    }.items():
        modes.add_argument(flag, dest="mode", action="store_const", const=flag, help=purpose)
    parser.add_argument("--list", action="store_true", help="name the kernels' checks and timings, and run none")
    building = parser.add_mutually_exclusive_group()
    building.add_argument("--no-build", action="store_true", help="run the program that is built already")
    building.add_argument("--build-only", action="store_true", help="build the program, and do not run it")
    options = parser.parse_intermixed_args(arguments)
    if options.list and options.mode in ("--steps", "--plans"):
        parser.error(f"--list does not go with {options.mode}")
    return options


def find_program(build: bool) -> Path:
    if build:
        return build_program()
    if not PROGRAM.exists():
        raise BuildError(f"there is no {PROGRAM}; run with --build-only where there is nvcc, and copy it here")
    return PROGRAM


def main(arguments: list[str]) -> int:
    options = parse(arguments)
    try:
        program = find_program(not options.no_build)
    except BuildError as error:
        print(f"cuda-check is not built: {error}", file=sys.stderr)
        return 2
    if options.build_only:
        print(program)
        return 0
    if options.mode == "--steps":
        return report_steps(program, options.words)
    flags = [flag for flag in (options.mode, options.list and "--list") if flag]
    return subprocess.call([program, *flags, *options.words], env=environment())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
