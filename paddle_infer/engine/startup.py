"""Imports Paddle without its noise."""

import contextlib
import io
import logging
import os


def import_paddle_quietly() -> None:
    os.environ.setdefault("GLOG_minloglevel", "2")
    # Paddle prints advice on training if OMP_NUM_THREADS is set.
    with contextlib.redirect_stderr(io.StringIO()) as muted:
        import paddle
    # Its import also sets up logging. A handler that kept the muted stream would swallow our own warnings.
    for handler in logging.root.handlers[:]:
        if getattr(handler, "stream", None) is muted:
            logging.root.removeHandler(handler)
    # Or it would answer a plain SIGTERM with a C++ stack trace.
    paddle.disable_signal_handler()
