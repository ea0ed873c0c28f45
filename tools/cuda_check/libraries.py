"""Lets the program, which loads cuBLAS by name, find the one that Torch or Paddle brought as a wheel."""

import os
import sys
from pathlib import Path


def environment() -> dict[str, str]:
    """This process's, with the wheel's folder after those that the user has set."""
    # The wheels for CUDA 11 and 12 have nvidia/cublas/lib, and those for 13 nvidia/cu13/lib.
    found = [str(file.parent) for entry in sys.path for file in sorted(Path(entry).glob("nvidia/*/lib/libcublas.so.*"))]
    folders = dict.fromkeys(filter(None, [os.environ.get("LD_LIBRARY_PATH"), *found]))
    return {**os.environ, "LD_LIBRARY_PATH": os.pathsep.join(folders)} if found else dict(os.environ)
