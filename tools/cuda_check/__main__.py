"""Builds build/cuda-check with nvcc, and runs it with the arguments given."""

import subprocess
import sys

from custom_ops.build import BuildError
from tools.cuda_check.sources import build_program

try:
    sys.exit(subprocess.call([build_program(), *sys.argv[1:]]))
except BuildError as error:
    sys.exit(f"cuda-check did not build: {error}")
