from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Engine, SamplingParams
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.selection import select_backend
from paddle_infer.specs import WEIGHT_FORMATS, LayerSpec, LinearSpec, NormSpec, RotarySpec, TransformerSpec
from tests.support.oracle import random_prompts, relative_error
from tests.support.stacks import MATRICES, random_stack, run_in_two_steps

BACKENDS = [select_backend("cpu"), select_backend("portable")]
ACTIVATIONS = st.sampled_from(["relu", "gelu", "gelu_tanh", "quick_gelu", "silu"])


@st.composite
def stacks(draw):
    layers, kv_heads = draw(st.integers(1, 3)), draw(st.integers(1, 3))
    head_size = draw(st.sampled_from([6, 16, 24, 72]))
    frequencies = tuple(0.7**index for index in range(draw(st.integers(0, head_size // 2))))
    axes = draw(st.just(()) | st.tuples(*[st.integers(0, 2)] * len(frequencies)))
    kind = LayerSpec(
        intermediate=draw(st.integers(9, 100)),
        activation=draw(ACTIVATIONS),
        gated=draw(st.booleans()),
        parallel_residual=draw(st.booleans()),
        rotary=RotarySpec(frequencies, 1.2, axes=axes) if frequencies else None,
        soft_cap=draw(st.sampled_from([0, 1.5])),
    )
    scales, windows = st.none() | st.floats(0.05, 0.3), st.sampled_from([0, 1, 5, 40])
    spec = TransformerSpec(
        tuple(replace(kind, attention_scale=draw(scales), window=draw(windows)) for _ in range(layers)),
        width=draw(st.integers(9, 70)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_size=head_size,
        norm=NormSpec(draw(st.sampled_from(["layer", "rms"])), 1e-3),
    )
    norms = ["query_norm", "key_norm", "attention.norm"] + ["feed_forward.norm"] * (not kind.parallel_residual)
    norms += [f"{branch}.{norm}_norm" for branch in ("attention", "feed_forward") for norm in ("branch", "post")]
    present = [norm for norm in norms if draw(st.booleans())]
    biases = [f"{name}.bias" for name in present + MATRICES if draw(st.booleans())]
    return spec, [f"{norm}.weight" for norm in present] + biases


@settings(max_examples=80)
@given(stacks(), st.lists(st.tuples(st.integers(1, 200), st.sampled_from([0, 0.5, 1])), min_size=1, max_size=4))
def test_any_stack(stack, sequences):
    spec, vectors = stack
    lengths = [length for length, _ in sequences]
    prefixes = [int(length * share) for length, share in sequences]
    native, portable = (
        run_in_two_steps(random_stack(spec, backend, "float32", vectors), lengths, prefixes) for backend in BACKENDS
    )
    assert relative_error(native, portable) < 1e-4


def linear_layer(backend, weight_format, matrix, activation="none", gated=False):
    spec = LinearSpec(matrix.shape[1], matrix.shape[0] // (1 + gated), activation, gated)
    layer = FusedLinear(spec, backend, weight_format)
    layer.weights.store_matrix("matrix.weight", 0, matrix, gated)
    layer.bind()
    return layer


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 150), st.integers(1, 100)),
    stored=st.sampled_from([np.float32, np.float16, ml_dtypes.bfloat16]),
    magnitude=st.sampled_from([0, 1e-7, 1e-3, 1, 1e3]),
)
def test_both_backends_hold_the_same_weights(weight_format, shape, stored, magnitude):
    matrix = (np.random.default_rng(0).laplace(size=shape) * magnitude).astype(stored)
    ids = as_tensor(np.arange(shape[0], dtype=np.int32))
    native, portable = (linear_layer(backend, weight_format, matrix).look_up(ids).numpy() for backend in BACKENDS)
    np.testing.assert_array_equal(native, portable)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize(("weight_format", "noise"), [("int8", 0.01), ("int4", 0.085), ("uint4", 0.072)])
def test_quantization_noise_is_what_the_bits_allow(backend, weight_format, noise):
    matrix = np.random.default_rng(0).normal(size=(64, 256)).astype(np.float32)
    held = linear_layer(backend, weight_format, matrix).look_up(as_tensor(np.arange(64, dtype=np.int32))).numpy()
    assert np.std(held - matrix) < noise


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize(
    "group",
    [np.full(32, 0.75), 100 + np.arange(32) % 16 / 4, np.resize([65504, -65504], 32), np.resize([65504, 65472], 32)],
    ids=["constant", "far from zero", "widest", "highest"],
)
def test_uint4_follows_a_groups_own_range(backend, group):
    held = linear_layer(backend, "uint4", group[None].astype(np.float32)).look_up(as_tensor(np.zeros(1, np.int32)))
    np.testing.assert_allclose(held.numpy()[0], group, rtol=1e-3)


@pytest.mark.parametrize("backend", BACKENDS, ids=lambda backend: backend.name)
@pytest.mark.parametrize(
    ("weight_format", "value"),
    [("float16", 1e5), ("int4", -1e9), ("uint4", 7e4), ("uint4", np.nan), ("int8", np.inf), ("float32", np.nan)],
)
def test_weights_that_do_not_fit_are_refused(backend, weight_format, value):
    with pytest.raises(UnfitWeightsError):
        linear_layer(backend, weight_format, np.array([[1, value]], np.float32))


@given(ACTIVATIONS, st.booleans(), st.integers(1, 30))
def test_linear(activation, gated, rows):
    random = np.random.default_rng(rows)
    matrix, inputs = (random.normal(size=shape).astype(np.float32) for shape in ((90, 37), (rows, 37)))
    native, portable = (
        linear_layer(backend, "float32", matrix, activation, gated)(as_tensor(inputs)).numpy() for backend in BACKENDS
    )
    assert relative_error(native, portable) < 1e-5


def all_logits(folder, weight_format, backend):
    return np.concatenate(Engine.from_pretrained(folder, weight_format, backend).logits(random_prompts([150, 1, 33])))


def test_a_whole_model(tiny_folder):
    native, portable = (all_logits(tiny_folder, "float32", backend) for backend in ("cpu", "portable"))
    assert relative_error(native, portable) < 1e-5
    prompts, params = random_prompts([150, 1, 33]), SamplingParams(max_new_tokens=40, ignore_eos=True)
    native, portable = (Engine.from_pretrained(tiny_folder, "float32", backend) for backend in ("cpu", "portable"))
    assert native.generate(prompts, params) == portable.generate(prompts, params)


@pytest.mark.parametrize(
    ("weight_format", "input_format"),
    [("float16", "float16"), ("bfloat16", "bfloat16"), ("int8", "int8"), ("int4", "int8"), ("uint4", "int8")],
)
def test_a_whole_model_with_fewer_bits(tiny_folder, weight_format, input_format):
    """The native ops round a product's inputs too, which should cost about what rounding its weights does."""
    cost = np.std(all_logits(tiny_folder, input_format, "portable") - all_logits(tiny_folder, "float32", "portable"))
    native, portable = (all_logits(tiny_folder, weight_format, backend) for backend in ("cpu", "portable"))
    assert np.std(native - portable) < 2 * cost
