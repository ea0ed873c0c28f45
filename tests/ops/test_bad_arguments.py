"""Whatever the native ops are given, they raise an exception or give a result; they never crash."""

from itertools import pairwise

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.batch import BLOCK_TOKENS, Run, Step, blocks_for, pack_step
from paddle_infer.ops.host import as_tensor
from paddle_infer.ops.native.weights import run_op
from paddle_infer.ops.selection import select_backend
from paddle_infer.query import Draw
from paddle_infer.specs import LinearSpec
from tests.ops.test_native_equals_portable import linear_layer
from tests.support.stacks import SMALL_STACK, random_stack

BACKEND = select_backend("cpu")
STACK = random_stack(SMALL_STACK, BACKEND, "float32", ["attention.norm.weight"])
STEP = pack_step([Run([0] * 3, 31, [1, 2], 1), Run([0] * 2, 0, [0], 2)], 1)._asdict()


def ints(*values):
    return np.array(values, np.int32)


def run_stack(**changes):
    cache = np.zeros((SMALL_STACK.layers, 3, *STACK.cache_spec().block_shape), np.float32)
    arrays = {"hidden": np.ones((5, SMALL_STACK.width), np.float32), "cache": cache} | STEP | changes
    tensors = {name: as_tensor(array) if isinstance(array, np.ndarray) else array for name, array in arrays.items()}
    hidden, cache = tensors.pop("hidden"), tensors.pop("cache")
    return STACK(hidden, Step(**tensors), cache).numpy()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("hidden", np.ones((5, 21), np.float32), r"hidden must have shape \[any, 20\], not \[5, 21\]"),
        ("hidden", np.ones((5, 20)), "hidden must be float32"),
        ("hidden", np.ones((0, 20), np.float32), "no tokens"),
        ("positions", ints(0, 1), "positions must have shape"),
        ("positions", np.arange(5), "positions must be int32"),
        ("offsets", ints(1, 3, 5), "offsets must run from 0"),
        ("offsets", ints(0, 0, 5), "offsets must increase"),
        ("offsets", ints(0, 9, 5), "offsets must increase"),
        ("past_lengths", ints(62, 0), "does not fit its block table"),
        ("past_lengths", ints(2**31 - 1, 0), "does not fit its block table"),
        ("past_lengths", ints(-1, 0), "does not fit its block table"),
        ("prefix_lengths", ints(0, 3), "inside its bidirectional prefix"),
        ("block_tables", ints([1, 3], [0, 0]), "block 3 is outside the cache"),
        ("block_tables", ints([-1, 2], [0, 0]), "block -1 is outside the cache"),
        ("wanted_rows", ints(5), "wanted_rows"),
        ("wanted_rows", ints(2, 2), "wanted_rows"),
        ("cache", np.zeros((2, 3, 2, 2, 32), np.float32), "cache must have shape"),
    ],
)
def test_a_bad_step_is_named(name, value, message):
    with pytest.raises(Exception, match=message):
        run_stack(**{name: value})


def test_weights_stored_for_a_gpu_are_refused_on_the_cpu():
    weights = BACKEND.new_weights("float32")
    weights.store_vector("matrix.weight", 0, np.ones((3, 4), np.float32).view(np.uint8))
    weights.storage_options["plain"] = True
    with pytest.raises(OSError, match="stored for a GPU"):
        BACKEND.linear(LinearSpec(4, 3), weights)(as_tensor(np.ones((1, 4), np.float32)))


def test_a_strided_view_is_read_as_its_values():
    hidden = np.random.default_rng(0).normal(size=(SMALL_STACK.width, 5)).astype(np.float32)
    np.testing.assert_array_equal(run_stack(hidden=as_tensor(hidden).T), run_stack(hidden=hidden.T.copy()))


def is_sound(step, cache_blocks=3):
    """What a step must satisfy, in Python's integers, which cannot overflow."""
    offsets, pasts, prefixes, tables, wanted = (
        step[name].tolist() for name in ("offsets", "past_lengths", "prefix_lengths", "block_tables", "wanted_rows")
    )
    tokens = len(step["positions"])
    if (offsets[0], offsets[-1]) != (0, tokens) or not all(a < b for a, b in pairwise([-1, *wanted, tokens])):
        return False
    for (first, end), past, prefix, table in zip(pairwise(offsets), pasts, prefixes, tables, strict=True):
        length = past + end - first
        if not (end > first and past >= 0 and length <= BLOCK_TOKENS * len(table) and 0 <= prefix <= length):
            return False
        if not all(0 <= block < cache_blocks for block in table[: blocks_for(length)]):
            return False
    return True


def test_the_unchanged_step_is_accepted():
    output = run_stack()
    assert is_sound(STEP) and output.shape == (3, SMALL_STACK.width) and np.isfinite(output).all()


@settings(max_examples=300)
@given(st.data())
def test_indices_are_accepted_exactly_if_they_are_sound(data):
    name = data.draw(st.sampled_from([name for name in STEP if name not in ("token_ids", "embeds")]))
    changed = STEP[name].copy()
    changed.flat[data.draw(st.integers(0, changed.size - 1))] = data.draw(
        st.integers(-2, 70) | st.integers(-(2**31), 2**31 - 1)
    )
    if is_sound(STEP | {name: changed}):
        assert np.isfinite(run_stack(**{name: changed})).all()
    else:
        with pytest.raises(Exception, match="paddle_infer_transformer: "):
            run_stack(**{name: changed})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("outputs=5", "outputs=50", "matrix.weight must have shape"),
        ("outputs=5", "outputs=-5", "option outputs must be a size"),
        ("outputs=5", "outputs=99999999999", "option outputs must be a size"),
        ("outputs=5", "", "option outputs must be a size"),
        ("format=float32", "format=int8", "matrix.weight must have shape"),
        ("format=float32", "format=int3", "option format cannot be 'int3'"),
        ("epsilon=0.1", "epsilon=nan", "option epsilon must be a finite number"),
        ("epsilon=0.1", "dropout=0.1", "unknown or repeated option 'dropout'"),
        ("=matrix.weight", "=matrix.bias", "matrix.weight is missing"),
        ("=matrix.weight", "=matrix.weight,norm.weight", "no tensors for the names"),
    ],
)
def test_bad_options_are_named(old, new, message):
    weights = linear_layer(BACKEND, "float32", np.ones((5, 3), np.float32)).weights
    options = "format=float32 outputs=5 inputs=3 epsilon=0.1 tensors=matrix.weight".replace(old, new)
    with pytest.raises(Exception, match=message):
        run_op("paddle_infer_linear", paddle.ones([2, 3]), list(weights.tensors.values()), options)


@pytest.mark.parametrize("token", [5, -3, 2**31 - 1, -(2**31)])
def test_an_id_outside_the_table_and_the_overrides(token):
    table = linear_layer(BACKEND, "int8", np.ones((5, 3), np.float32))
    with pytest.raises(Exception, match=f"id {token} is outside -2 to 4"):
        table.look_up(as_tensor(ints(0, token)), paddle.ones([2, 3]))


@pytest.mark.parametrize(
    "draw", [Draw(2), Draw(-1), Draw(0, np.nan), Draw(0, 1, -1), Draw(0, 1, 0, 0), Draw(0, 1, 0, 1, 0, 1.0)]
)
def test_a_bad_draw(draw):
    with pytest.raises(Exception, match="paddle_infer_sample: "):
        BACKEND.sample(np.ones((2, 9), np.float32), [draw])
