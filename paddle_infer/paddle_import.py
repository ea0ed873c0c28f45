"""Imports Paddle, and undoes what that does to the process's environment and its root logger."""

import ctypes
import importlib
import logging
import os
import sys
import warnings
from pathlib import Path

# A GPU build's compiler reads these long after the import, in any program that goes on to use Paddle itself.
_READ_LATER = ("CINN_CONFIG_PATH", "runtime_include_dir")


def import_paddle() -> None:
    if "paddle" in sys.modules:
        return
    # This advice is about compiling at run time, which this package never does.
    warnings.filterwarnings("ignore", message="No ccache found")
    environment, level, handlers = dict(os.environ), logging.root.level, logging.root.handlers[:]
    try:
        paddle = importlib.import_module("paddle")
        # Paddle has set OMP_NUM_THREADS for its OpenMP, which reads it at the first call. Were it gone by then,
        # Paddle's own ops would take every core on any new thread.
        for library in Path(paddle.__path__[0]).glob("libs/libiomp5.so"):
            ctypes.CDLL(str(library)).omp_get_max_threads()
    finally:
        for name in os.environ.keys() - environment.keys() - set(_READ_LATER):
            del os.environ[name]
        os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
        logging.root.setLevel(level)
        for handler in set(logging.root.handlers) - set(handlers):
            logging.root.removeHandler(handler)
