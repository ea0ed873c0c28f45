"""Random matrices that come quantised."""

from dataclasses import replace

import numpy as np

from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.quantization import CODINGS, QuantizedMatrix
from tests.support.stacks import MATRICES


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


def mixed_stack(spec, backend, formats, as_float32=False, reordered=()):
    """`formats` has one for each of a layer's four matrices, layer by layer. `as_float32` keeps only their values.

    The quantised matrices whose indices are in `reordered` have an order of their inputs.
    """
    stack = FusedMultiTransformer(spec, backend, "float32" if as_float32 else "int4")
    slots, random = stack.slots(), np.random.default_rng(0)
    for index, matrix_format in reversed(list(enumerate(formats))):
        layer, module = index // 4, MATRICES[index % 4]
        name, slot = f"{module}.weight", slots[f"{module}.weight"]
        shape = (sum(slot.parts), slot.inputs)
        stack.weights.store_vector(f"{module}.bias", layer, random.normal(0, 0.2, shape[0]).astype(np.float32))
        if matrix_format in CODINGS:
            matrix = random_levels(matrix_format, shape, index)
            values = weights_of(matrix)
            if index in reordered:
                matrix = replace(matrix, input_order=random.permutation(slot.inputs).astype(np.int32))
                values[:, matrix.input_order] = values.copy()
            stack.weights.store_matrix(name, layer, values if as_float32 else matrix, slot.gated)
        else:
            values = (random.integers(-16, 17, shape) / 64).astype(np.float32)  # Exact in every float format.
            own_format = None if as_float32 else matrix_format
            stack.weights.store_matrix(name, layer, values, slot.gated, weight_format=own_format)
    for layer in range(spec.layers):
        for branch in ("attention", "feed_forward")[: 2 - spec.kind.parallel_residual]:
            stack.weights.store_vector(f"{branch}.norm.weight", layer, np.full(spec.width, 0.5, np.float32))
    stack.bind()
    return stack
