"""What a tower of patches asks of the native stack: rotary axes, and coarse attention."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.batch import ModelInputs, Run, blocks_for
from paddle_infer.layers.cache import KVCache
from paddle_infer.models.rotary import axial_rotary
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.library import load_native_ops
from paddle_infer.specs import WEIGHT_FORMATS, LayerSpec, TransformerSpec
from tests.ops.test_native_equals_portable import BACKENDS
from tests.support.stacks import MATRICES, as_step, random_stack

NATIVE, PORTABLE = BACKENDS
KIND = LayerSpec(4304, "gelu_tanh", rotary=axial_rotary(72, 10000))
TOWER = TransformerSpec((KIND,), 40, 2, 2, 72, keeps_cache=False, coarse_attention=True)
NARROW = replace(TOWER, layer_specs=(replace(KIND, intermediate=30),) * 2)
BIASES = [f"{matrix}.bias" for matrix in MATRICES]


def attend(stack, lengths, **extras):
    """An image of each length, whose contents depend on nothing else."""
    blocks = blocks_for(max(lengths))
    tables = np.arange(len(lengths) * blocks).reshape(-1, blocks).tolist()
    runs = [Run([0] * n, 0, table, n, ModelInputs(prefix_length=n)) for n, table in zip(lengths, tables, strict=True)]
    hidden = np.concatenate([np.random.default_rng(n).normal(size=(n, stack.spec.width)) for n in lengths])
    places = np.concatenate([np.stack(np.divmod(np.arange(n), 18), 1) for n in lengths], dtype=np.int32)
    extras = {name: as_tensor(array) for name, array in ({"rotary_positions": places} | extras).items()}
    cache = KVCache(stack.cache_spec(), len(lengths) * blocks, stack.backend.place)
    return stack(as_tensor(hidden.astype(np.float32)), as_step(runs), cache.tensor, **extras).numpy()


@pytest.mark.parametrize("weight_format", WEIGHT_FORMATS)
def test_the_towers_shapes_cost_no_more_than_the_formats_rounding(weight_format):
    def run(backend, held_as):
        return attend(random_stack(TOWER, backend, held_as, BIASES), [300, 20])

    input_format = "int8" if "int" in weight_format else weight_format
    cost = np.std(run(PORTABLE, input_format) - run(PORTABLE, "float32"))
    assert np.std(run(NATIVE, weight_format) - run(PORTABLE, weight_format)) < max(2 * cost, 1e-5)


@settings(max_examples=15)
@given(
    st.sampled_from(["bfloat16", "int8"]), st.lists(st.integers(1, 60) | st.integers(250, 530), min_size=1, max_size=4)
)
def test_neither_packing_nor_threads_change_a_bit(weight_format, lengths):
    stack = random_stack(NARROW, NATIVE, weight_format, BIASES)
    load_native_ops(threads=1)
    alone = np.concatenate([attend(stack, [length]) for length in lengths])
    load_native_ops(threads=2)
    np.testing.assert_array_equal(attend(stack, lengths), alone)


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (np.zeros((3, 1), np.int32), "no column for the axis 1"),
        (np.zeros((3, 0), np.int32), "must have from 1 to 512 columns"),
        (np.zeros((2, 2), np.int32), r"rotary_positions must have shape \[3, any\]"),
        (np.zeros((3, 2), np.int64), "rotary_positions must be int32"),
    ],
)
def test_bad_positions_are_named(positions, message):
    with pytest.raises(Exception, match=message):
        attend(random_stack(NARROW, NATIVE, "float32", []), [3], rotary_positions=positions)


def test_coarse_attention_is_refused_where_the_cache_is_kept():
    with pytest.raises(Exception, match="coarse attention keeps no cache"):
        attend(random_stack(replace(NARROW, keeps_cache=True), NATIVE, "int8", []), [3])
