"""Loads the native op library that was built at install time."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import paddle

from paddle_infer.errors import BackendError
from paddle_infer.machine import checked_threads
from paddle_infer.ops import paddle_internals

_FOLDER = Path(__file__).parent
LIBRARY_PREFIX = "libpaddle_infer_ops-"


class MissingLibraryError(BackendError):
    """There is no library that this Paddle can load."""

    def __init__(self, cause: str, remedy: str = "install a C++17 compiler (g++ 11 or later)") -> None:
        super().__init__(
            f"{cause}. To build them, {remedy} and reinstall paddle-infer with "
            "`pip install --force-reinstall --no-deps --no-cache-dir`."
        )


class MissingCudaError(BackendError):
    """The library has no CUDA kernels that run on this GPU."""


def load_native_ops(threads: int | None = None) -> None:
    """Lets `paddle.inference` load a native export. `threads` holds for the programs that the calling thread runs."""
    threads = checked_threads(threads)
    load_library().paddle_infer_set_threads(threads)


def require_cuda_ops(gpu: int) -> None:
    """Asks before any op runs: inside a program, a kernel that cannot be launched would end the process."""
    find_problem = load_library().paddle_infer_cuda_problem
    find_problem.restype = ctypes.c_char_p
    if problem := find_problem(gpu):
        raise MissingCudaError(problem.decode(errors="replace"))
    find_setting_error = load_library().paddle_infer_cuda_setting_error
    find_setting_error.restype = ctypes.c_char_p
    if message := find_setting_error():
        raise BackendError(f"{message.decode(errors='replace')}.")


@contextmanager
def private_weights() -> Iterator[None]:
    """Tells this thread's CUDA ops that nothing else reads their weights, so they may unpack them in place."""
    load_library().paddle_infer_set_weights_private(True)
    try:
        yield
    finally:
        load_library().paddle_infer_set_weights_private(False)


def take_op_error() -> str | None:
    """Returns the message of the last native op that failed on this thread, and forgets it."""
    message = load_library().paddle_infer_take_op_error()
    return message.decode(errors="replace") if message else None


def build_failure() -> str | None:
    """The compiler's message, if the install could not build the native ops or their CUDA kernels."""
    log = _FOLDER / "build.log"
    if not log.exists():
        return None
    return f"{log.read_text('utf-8').splitlines()[0]} (the compiler's whole output is in {log})"


def library_path() -> Path:
    """Paddle has no stable C++ interface, so the file's name says which release it was built against."""
    return _FOLDER / f"{LIBRARY_PREFIX}{paddle.__version__}.so"


@functools.cache
def load_library() -> ctypes.CDLL:
    """Registers the ops with Paddle, and returns the library's C functions."""
    path = library_path()
    if not path.exists():
        others = [other.stem.removeprefix(LIBRARY_PREFIX) for other in _FOLDER.glob(f"{LIBRARY_PREFIX}*.so")]
        if not others and (failure := build_failure()):
            raise MissingLibraryError(f"The native ops did not compile: {failure}", "mend that")
        raise MissingLibraryError(
            f"The native ops were built for Paddle {', '.join(others)}, but this is Paddle {paddle.__version__}"
            if others
            else "The native ops were not built when paddle-infer was installed"
        )
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise MissingLibraryError(f"The native ops do not load on this machine ({error})") from None
    for name in ("startup_error", "instruction_set", "supported_instruction_sets", "take_op_error"):
        getattr(library, f"paddle_infer_{name}").restype = ctypes.c_char_p
    if message := library.paddle_infer_startup_error():
        raise BackendError(message.decode(errors="replace"))
    paddle_internals.register_custom_ops(path)
    return library
