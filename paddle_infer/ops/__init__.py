"""One typed op set, and the backends that implement it."""

from paddle_infer.paddle_import import import_paddle

import_paddle()  # Before any module of this package imports it.

from paddle_infer.ops.library import load_native_ops  # noqa: E402

__all__ = ["load_native_ops"]
