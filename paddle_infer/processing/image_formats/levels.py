"""Scales samples of any depth to 8 bits."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError


def to_8_bits(values: Array, name: str, white: int | None = None) -> Array:
    """Scales where Pillow's own conversion would clip at 255."""
    if values.dtype == np.uint8:
        return values
    scaled = values.astype(np.float32)
    scaled *= 255 / (white or _white(values, name))
    return np.rint(scaled, out=scaled).astype(np.uint8)


def _white(values: Array, name: str) -> int:
    """The type says it, or else it is the lowest usual level that holds all values."""
    if values.dtype.kind == "u" and values.itemsize == 2:
        return 65535
    lowest, highest = float(values.min()), float(values.max())
    span = f"{name} has values from {lowest:g} to {highest:g}"
    for white in (1, 255, 65535) if values.dtype.kind in "bf" else (255, 65535):
        if -0.001 <= lowest <= highest <= white * 1.001:  # Arithmetic on an image leaves it a little outside.
            if white > 1 and values.dtype.kind == "f" and _is_mostly_fractions(values):
                raise RequestError(f"{span}, but mostly below 1.0. Clip them to 0.0 to 1.0, or give 8-bit values.")
            return white
    raise RequestError(f"{span}. Scale them to 0 to 255, or 0.0 to 1.0.")


def _is_mostly_fractions(values: Array) -> bool:
    """Whether white seems to be 1.0, with highlights above it. On the next scale such an image would be black."""
    return bool(np.count_nonzero((values > 1 / 255) & (values < 1)) > np.count_nonzero(values >= 1))
