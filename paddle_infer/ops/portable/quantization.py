"""Weight quantisation in NumPy. It gives the same levels and scales as the native op, bit for bit."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.quantization import GROUP, QuantizedMatrix, in_groups
from paddle_infer.specs import WeightFormat

# Where the value of largest magnitude may land on the int4 scale: near -8, which has no positive twin.
_INT4_EXTREME_LEVELS = np.arange(-7, -9.1, -0.25, dtype=np.float32)
# How many steps a group's range may span on the uint4 scale, which has 15, and where its middle may land.
_UINT4_SPANS = (14.5, 15.0, 15.5)
_UINT4_MIDDLES = (-0.75, -0.5, -0.25)
_VALUES_AT_ONCE = 1 << 17


def quantize(matrix: Array, weight_format: WeightFormat) -> QuantizedMatrix:
    """Takes float32 [outputs, inputs], and needs no data."""
    if weight_format == "int8":
        scales = np.abs(matrix).max(1) / 127
        levels = np.rint(np.clip(matrix * _inverse(scales)[:, None], -127, 127))
        return QuantizedMatrix(levels.astype(np.int8), scales, bits=8)
    step = -(-_VALUES_AT_ONCE // matrix.shape[1])
    starts = range(0, len(matrix), step)
    return QuantizedMatrix.join([_to_four_bits(matrix[start : start + step], weight_format) for start in starts])


def _to_four_bits(matrix: Array, weight_format: WeightFormat) -> QuantizedMatrix:
    outputs, inputs = matrix.shape
    # With a group's members along the first axis, sums add them up in order, as the native op does.
    members = np.ascontiguousarray(in_groups(matrix).reshape(-1, GROUP).T)
    offsets = None
    if weight_format == "int4":
        scales = _int4_scale(members).astype(np.float16)
    else:
        scales, offsets = (values.astype(np.float16) for values in _uint4_scale_and_offset(members))
        members = members - offsets.astype(np.float32)
    levels = _nearest(members * _inverse(scales.astype(np.float32))).astype(np.int8)
    offsets = None if offsets is None else offsets.reshape(outputs, -1)
    return QuantizedMatrix(levels.T.reshape(outputs, -1)[:, :inputs], scales.reshape(outputs, -1), offsets)


def _inverse(values: Array) -> Array:
    return np.divide(1, values, out=np.zeros_like(values), where=np.abs(values) > 1e-30)


def _nearest(levels: Array) -> Array:
    return np.rint(np.clip(levels, -8, 7))


def _sum(members: Array) -> Array:
    """In order. NumPy adds up a single column pairwise."""
    return np.asarray(members.sum(0) if members.shape[1] > 1 else members.cumsum(0)[-1])


def _int4_scale(members: Array) -> Array:
    """Fits a scale by least squares to each candidate rounding, and keeps the best fit."""
    extreme = np.take_along_axis(members, np.abs(members).argmax(0)[None], 0)[0]
    best_scale, best_fit = np.zeros_like(extreme), np.zeros_like(extreme)
    for level in _INT4_EXTREME_LEVELS:
        rounded = _nearest(members * (_inverse(extreme) * level))
        products = _sum(rounded * members)
        scale = products * _inverse((rounded * rounded).sum(0))
        best_scale = np.where(scale * products > best_fit, scale, best_scale)
        best_fit = np.maximum(scale * products, best_fit)
    return best_scale


def _uint4_scale_and_offset(members: Array) -> tuple[Array, Array]:
    """Fits a line by least squares to each candidate rounding, and then to the rounding that the best line gives."""
    lowest, highest = members.min(0), members.max(0)
    middle = (lowest + highest) * 0.5
    centred = members - middle
    mean = _sum(centred) * (1 / GROUP)
    best_scale, best_offset, best_fit = np.zeros_like(mean), np.zeros_like(mean), np.zeros_like(mean)

    def consider(inverse_scale: Array, middle_level: Array | float) -> None:
        rounded = _nearest(centred * inverse_scale + middle_level)
        total = rounded.sum(0)
        covariance = _sum(rounded * centred) - total * mean
        scale = covariance * _inverse((rounded * rounded).sum(0) - total * total * (1 / GROUP))
        offset, fit = mean - scale * total * (1 / GROUP), scale * covariance
        better = fit > best_fit
        for best, values in ((best_scale, scale), (best_offset, offset), (best_fit, fit)):
            np.copyto(best, values, where=better)

    for span in _UINT4_SPANS:
        for middle_level in _UINT4_MIDDLES:
            consider(_inverse(highest - lowest) * span, middle_level)
    consider(_inverse(best_scale), -best_offset * _inverse(best_scale))
    return best_scale, best_offset + middle
