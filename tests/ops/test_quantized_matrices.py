"""Matrices that come quantised, and stacks whose matrices differ in format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.layers.linear import FusedLinear
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.portable.quantization import quantize
from paddle_infer.ops.selection import select_backend
from paddle_infer.quantization import CODINGS, QUANTIZED_FORMATS, QuantizedMatrix
from paddle_infer.specs import LinearSpec
from tests.support.levels import random_levels, weights_of

BACKENDS = [select_backend("cpu"), select_backend("portable")]
each_backend = pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
FORMATS = st.sampled_from(list(CODINGS))
SHAPES = st.tuples(st.integers(1, 70), st.integers(1, 100))


@given(FORMATS, SHAPES, st.data())
def test_cutting_and_permuting_keep_the_weights(matrix_format, shape, data):
    matrix = random_levels(matrix_format, shape)
    weights = weights_of(matrix)
    assert matrix.format == matrix_format
    np.testing.assert_array_equal(matrix.dequantize(), weights)
    order = np.array(data.draw(st.permutations(range(shape[0]))))
    for rows in (order, slice(shape[0] // 2, None), range(shape[0] // 2, shape[0])):
        np.testing.assert_array_equal(matrix.take_rows(rows).dequantize(), weights[rows])
    start = data.draw(st.integers(0, shape[1] - 1))
    inputs = range(start, data.draw(st.integers(start + 1, shape[1])))
    if matrix_format == "int8" or start % 32 == 0 or start // 32 == inputs[-1] // 32:
        np.testing.assert_array_equal(matrix.take_inputs(inputs).dequantize(), weights[:, inputs])
    else:
        with pytest.raises(ValueError, match="between groups"):
            matrix.take_inputs(inputs)


@pytest.mark.parametrize(
    "formats",
    [
        "int4 int4 int4",
        "int4 uint4 uint4",
        "int4 grouped_int8 grouped_int8",
        "uint4 grouped_int8 uint8",
        "uint8 int4 uint8",
        "int8 int8 int8",
    ],
)
def test_joining_takes_the_narrowest_exact_format(formats):
    *own, common = formats.split()
    parts = [random_levels(name, (3 + seed, 45), seed) for seed, name in enumerate(own)]
    joined = QuantizedMatrix.join(parts)
    assert joined.format == common
    np.testing.assert_array_equal(joined.dequantize(), np.concatenate([weights_of(part) for part in parts]))


def test_int8_widens_only_if_float16_holds_its_scales():
    matrix = random_levels("int8", (2, 45))
    with pytest.raises(ValueError, match="exactly"):
        QuantizedMatrix.join([matrix, random_levels("int4", (2, 45))])
    with pytest.raises(ValueError, match="exactly"):
        random_levels("uint4", (2, 45)).widen("grouped_int8")
    exact = QuantizedMatrix(matrix.levels, np.array([0.5, -3], np.float32), bits=8)
    np.testing.assert_array_equal(exact.widen("uint8").dequantize(), weights_of(exact))


@pytest.mark.parametrize(
    ("levels", "scales", "bits", "message"),
    [
        (np.full((2, 33), 8, np.int8), np.ones((2, 2), np.float16), 4, "from -8 to 7"),
        (np.ones((2, 33), np.uint8), np.ones((2, 2), np.float16), 4, "levels must be int8"),
        (np.ones((2, 33), np.int8), np.ones((2, 1), np.float16), 4, "scales must be float16"),
        (np.ones((2, 33), np.int8), np.ones((2, 2), np.float32), 8, "scales must be float16"),
        (np.ones((2, 33), np.int8), np.ones((2, 2), np.float16), 5, "no format"),
    ],
)
def test_malformed_levels_are_refused(levels, scales, bits, message):
    with pytest.raises(ValueError, match=message):
        QuantizedMatrix(levels, scales, bits=bits)


def linear_layer(backend, matrix, gated=False):
    layer = FusedLinear(LinearSpec(matrix.shape[1], matrix.shape[0] // (1 + gated), gated=gated), backend, "int4")
    layer.store("matrix.weight", 0, matrix, layer.slots()["matrix.weight"])
    layer.bind()
    return layer


@each_backend
@settings(max_examples=40)
@given(FORMATS, SHAPES)
def test_given_levels_are_held_as_they_are(backend, matrix_format, shape):
    matrix = random_levels(matrix_format, shape)
    rows = linear_layer(backend, matrix).look_up(as_tensor(np.arange(shape[0], dtype=np.int32)))
    np.testing.assert_array_equal(rows.numpy(), weights_of(matrix))


@each_backend
@pytest.mark.parametrize("field", ["scales", "offsets"])
def test_scales_and_offsets_must_be_finite(backend, field):
    matrix = random_levels("uint4", (3, 40))
    getattr(matrix, field)[2, 1] = np.inf
    with pytest.raises(UnfitWeightsError):
        linear_layer(backend, matrix)


@pytest.mark.parametrize("weight_format", QUANTIZED_FORMATS)
@settings(max_examples=25)
@given(SHAPES, st.booleans())
def test_numpy_lays_levels_out_as_the_op_does(weight_format, shape, gated):
    values = np.random.default_rng(0).laplace(size=(shape[0] * (1 + gated), shape[1])).astype(np.float32)
    if weight_format == "uint4":  # Whole groups, as the op gives the padding the level nearest to zero.
        values = np.resize(values, (len(values), -(-shape[1] // 32) * 32))
    packed = []
    for matrix in (values, quantize(values, weight_format)):
        weights = BACKENDS[0].new_weights(weight_format)
        weights.store_matrix("matrix", 0, matrix, gated)
        packed.append(weights.tensors["matrix"].numpy())
    np.testing.assert_array_equal(*packed)
