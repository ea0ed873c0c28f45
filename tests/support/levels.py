"""Random matrices that come quantised."""

import numpy as np

from paddle_infer.quantization import QuantizedMatrix


def random_levels(matrix_format, shape, seed=0):
    """Every level is used, scales have both signs, and a row's weights have a norm of about 1."""
    random, bits = np.random.default_rng(seed), int(matrix_format[-1])
    half, size = 2 ** (bits - 1), shape[1] ** -0.5
    levels = random.integers(-half, half, shape).astype(np.int8)
    if matrix_format == "int8":
        return QuantizedMatrix(levels, random.normal(0, 2 * size / half, shape[0]).astype(np.float32), bits=8)
    groups = (shape[0], (shape[1] + 31) // 32)
    offsets = random.normal(0, size / 2, groups).astype(np.float16) if matrix_format.startswith("u") else None
    return QuantizedMatrix(levels, random.normal(0, 2 * size / half, groups).astype(np.float16), offsets, bits)


def weights_of(matrix):
    """Apart from the package's own dequantiser."""
    if matrix.scales.ndim == 1:
        return matrix.levels * matrix.scales[:, None]
    group = np.arange(matrix.shape[1]) // 32
    weights = matrix.levels * matrix.scales[:, group].astype(np.float32)
    return weights if matrix.offsets is None else weights + matrix.offsets[:, group].astype(np.float32)
