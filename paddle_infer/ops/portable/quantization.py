"""Weight quantisation in NumPy. It gives the same levels and scales as the native op, bit for bit."""

import numpy as np

from paddle_infer.batch import Array

GROUP = 32

# Where the value of largest magnitude may land on the int4 scale: near -8, which has no positive twin.
_INT4_EXTREME_LEVELS = np.arange(-7, -9.1, -0.25, dtype=np.float32)
_ROWS_AT_ONCE = 128


def quantize_int8(matrix: Array) -> tuple[Array, Array]:
    """Returns levels like the float32 matrix, and a float32 scale for each output."""
    scales = np.abs(matrix).max(1) / 127
    return np.rint(np.clip(matrix * _inverse(scales)[:, None], -127, 127)).astype(np.int8), scales


def quantize_int4(matrix: Array) -> tuple[Array, Array]:
    """Returns levels [outputs, groups, 32] and float16 scales [outputs, groups]."""
    outputs, inputs = matrix.shape
    groups = -(-inputs // GROUP)
    levels = np.empty((outputs, groups, GROUP), np.int8)
    scales = np.empty((outputs, groups), np.float16)
    for start in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        padded = np.pad(matrix[rows], ((0, 0), (0, -inputs % GROUP)))
        # With a group's members along the first axis, sums add them up in order, as the native op does.
        members = np.ascontiguousarray(padded.reshape(-1, GROUP).T)
        scale = _int4_scale(members).astype(np.float16)
        rounded = _int4_levels(members, _inverse(scale.astype(np.float32)))
        levels[rows] = rounded.T.reshape(-1, groups, GROUP)
        scales[rows] = scale.reshape(-1, groups)
    return levels, scales


def _inverse(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def _int4_levels(members: Array, inverse_scale: Array) -> Array:
    return np.rint(np.clip(members * inverse_scale, -8, 7))


def _int4_scale(members: Array) -> Array:
    """Fits a scale by least squares to each candidate rounding, and keeps the best fit."""
    extreme = np.take_along_axis(members, np.abs(members).argmax(0)[None], 0)[0]
    best_scale, best_fit = np.zeros_like(extreme), np.zeros_like(extreme)
    for level in _INT4_EXTREME_LEVELS:
        rounded = _int4_levels(members, _inverse(extreme) * level)
        products = (rounded * members).sum(0)
        scale = products * _inverse((rounded * rounded).sum(0))
        best_scale = np.where(scale * products > best_fit, scale, best_scale)
        best_fit = np.maximum(scale * products, best_fit)
    return best_scale
