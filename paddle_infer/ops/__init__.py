"""One typed op set, and the backends that implement it."""

from paddle_infer.ops.library import load_native_ops

__all__ = ["load_native_ops"]
