"""Matrices that come quantised, and stacks whose matrices differ in format."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.batch import Run, pack_step
from paddle_infer.layers.fused import size_in_bytes
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.portable.quantization import quantize
from paddle_infer.ops.selection import select_backend
from paddle_infer.quantization import CODINGS, QUANTIZED_FORMATS, QuantizedMatrix
from paddle_infer.specs import WEIGHT_FORMATS, LayerSpec, LinearSpec, TransformerSpec
from paddle_infer.verification.single_layer import run_layer
from tests.support.levels import mixed_stack, random_levels, weights_of
from tests.support.oracle import relative_error
from tests.support.stacks import run_in_two_steps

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


def three_layers(gated=True, parallel_residual=False):
    return TransformerSpec((LayerSpec(70, "silu", gated, parallel_residual),) * 3, 40, 4, 2, 12)


@settings(max_examples=25)
@given(st.lists(st.sampled_from([*CODINGS, *WEIGHT_FORMATS]), min_size=12, max_size=12), st.booleans(), st.booleans())
def test_every_matrix_of_a_stack_may_have_its_own_format(formats, gated, parallel_residual):
    spec = three_layers(gated, parallel_residual)
    expected = run_in_two_steps(mixed_stack(spec, BACKENDS[0], formats, as_float32=True), [37, 1], [0, 0])
    native, portable = (run_in_two_steps(mixed_stack(spec, backend, formats), [37, 1], [0, 0]) for backend in BACKENDS)
    assert relative_error(portable, expected) < 1e-4
    assert relative_error(native, expected) < 3e-2  # It rounds each product's inputs to 8 bits.


@settings(max_examples=15)
@given(st.sets(st.integers(0, 11)), st.booleans(), st.booleans())
def test_every_matrix_of_a_stack_may_have_its_own_order_of_inputs(reordered, gated, parallel_residual):
    spec, formats = three_layers(gated, parallel_residual), ["int4", "uint4", "uint8"] * 4
    expected, native, portable = (
        run_in_two_steps(mixed_stack(spec, backend, formats, as_float32, reordered), [37, 1], [0, 0])
        for backend, as_float32 in ((BACKENDS[0], True), (BACKENDS[0], False), (BACKENDS[1], False))
    )
    assert relative_error(portable, expected) < 1e-4
    assert relative_error(native, expected) < 3e-2


@pytest.mark.parametrize("index", [-1, 40])
def test_an_order_that_leaves_the_inputs_gives_nan(index):
    stack = mixed_stack(three_layers(), BACKENDS[0], ["int4"] * 12, reordered={0})
    stack.weights.store_vector("attention.input.input_order", 0, np.full(40, index, np.int32))
    assert np.isnan(run_in_two_steps(stack, [1], [0])).all()


MIXED = [
    "uint4",
    "int4",
    "uint8",
    "int8",
    "uint8",
    "int4",
    "uint8",
    "float16",
    "uint4",
    "int4",
    "uint8",
    "grouped_int8",
]


def test_a_mixed_stack_holds_each_matrix_once():
    spec, cpu = three_layers(), BACKENDS[0]
    layers = [mixed_stack(spec.cut(0, 1), cpu, MIXED[first : first + 4]) for first in (0, 4, 8)]
    assert size_in_bytes(mixed_stack(spec, cpu, MIXED)) == sum(map(size_in_bytes, layers))


@pytest.mark.parametrize("layer", range(3))
def test_one_layer_of_a_mixed_stack_runs_alone(layer):
    hidden = np.random.default_rng(0).normal(size=(5, 40)).astype(np.float32)
    stacks = [mixed_stack(three_layers(), BACKENDS[0], MIXED, as_float32) for as_float32 in (False, True)]
    mixed, exact = (run_layer(stack, layer, [hidden], [pack_step([Run([0] * 5, 0, [0], 5)], 1)])[0] for stack in stacks)
    assert relative_error(mixed, exact) < 3e-2


@pytest.mark.parametrize(
    ("formats", "message"),
    [
        ("uint4,uint8", "one for each of 3 layers"),
        ("", "one for each of 3 layers"),
        ("uint4,int5,uint4", "cannot be 'int5'"),
        ("uint4,uint8,uint8", "attention.input.weight.uint4 must have shape"),
        ("uint4,int8,uint4", "attention.input.weight.int8 is missing"),
        ("uint4", "attention.input.weight is missing"),
    ],
)
def test_formats_that_disagree_with_the_tensors_are_refused(formats, message):
    stack = mixed_stack(three_layers(), BACKENDS[0], MIXED)
    stack.weights.storage_options["attention.input.weight.format"] = formats
    stack.bind()
    with pytest.raises(OSError, match=message):
        run_in_two_steps(stack, [1], [0])
