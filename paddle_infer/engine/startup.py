"""Imports Paddle without its noise, for a process that is this package's own."""

import contextlib
import io
import os

from paddle_infer.paddle_import import import_paddle


def import_paddle_quietly() -> None:
    os.environ.setdefault("GLOG_minloglevel", "2")
    # Paddle prints advice on training if OMP_NUM_THREADS is set.
    with contextlib.redirect_stderr(io.StringIO()):
        import_paddle()
    import paddle

    # Or it would answer a plain SIGTERM with a C++ stack trace.
    paddle.disable_signal_handler()
