"""The native position bias, cross-attention branch and cache write."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.batch import ModelInputs, Run, blocks_for
from paddle_infer.layers.cache import KVCache
from paddle_infer.ops.host import as_tensor
from paddle_infer.specs import LayerSpec, TransformerSpec
from tests.ops.test_bad_arguments import ints
from tests.ops.test_native_equals_portable import BACKENDS
from tests.support.oracle import relative_error
from tests.support.stacks import SMALL_STACK, as_step, random_stack

NATIVE = BACKENDS[0]
ENCODED_LENGTHS = (1, 37, 150)
DECODER = replace(SMALL_STACK, position_bias_reach=3, cross_attention=True)


class Text(NamedTuple):
    length: int
    bidirectional: bool
    wanted: int
    prompt: int  # Among ENCODED_LENGTHS.


TEXTS = st.lists(
    st.builds(Text, st.integers(1, 150), st.booleans(), st.integers(0, 3), st.integers(0, 2)), min_size=1, max_size=4
).filter(lambda texts: any(text.wanted for text in texts))


@st.composite
def stacks(draw):
    kind = LayerSpec(40, "gelu", soft_cap=draw(st.sampled_from([0, 1.5])), window=draw(st.sampled_from([0, 9])))
    kv_heads = draw(st.integers(1, 2))
    spec = TransformerSpec(
        (kind,) * draw(st.integers(1, 2)),
        *(33, kv_heads * draw(st.integers(1, 3)), kv_heads, draw(st.sampled_from([6, 16, 32, 64]))),
        position_bias_reach=draw(st.sampled_from([0, 2, 40])),
        cross_attention=draw(st.sampled_from([True, True, False])),
    )
    norms = [f"{branch}.{norm}.weight" for branch in spec.branches for norm in ("norm", "branch_norm", "post_norm")]
    biases = [f"{branch}.{end}.bias" for branch in spec.branches for end in ("input", "output")]
    vectors = [name for name in [*norms, *biases, "query_norm.weight", "key_norm.weight"] if draw(st.booleans())]
    return spec, vectors + ["position_bias"] * bool(spec.position_bias_reach)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def decode(stack, texts):
    """The wanted rows of one step. The encoder's rows are written in two steps, the second from inside a block."""
    spec = stack.spec
    free = iter(np.random.default_rng(0).permutation(30).tolist())
    cache = KVCache(stack.cache_spec(), 30, stack.backend.place)
    tables = [[next(free) for _ in range(blocks_for(length))] for length in ENCODED_LENGTHS]
    for layer in range(spec.layers):
        encoded = [normal([layer, length], length, 2 * spec.kv_heads * spec.head_size) for length in ENCODED_LENGTHS]
        for start, end in ((0, 20), (20, None)):
            parts = [(rows[start:end], table) for rows, table in zip(encoded, tables, strict=True) if len(rows) > start]
            step = as_step([Run([0] * len(rows), start, table, 0) for rows, table in parts])
            stack.write_cache(layer, as_tensor(np.concatenate([rows for rows, _ in parts])), step, cache.tensor)

    runs = []
    for length, bidirectional, wanted, _ in texts:
        blocks = [next(free) for _ in range(blocks_for(length))]
        runs.append(
            Run([0] * length, 0, blocks, min(length, wanted), ModelInputs(prefix_length=length * bidirectional))
        )
    extras = {
        "cross_block_tables": as_tensor(ints(*((tables[text.prompt] + [-1] * 4)[:5] for text in texts))),
        "cross_lengths": as_tensor(ints(*(ENCODED_LENGTHS[text.prompt] for text in texts))),
    }
    hidden = as_tensor(np.concatenate([normal(text.length, text.length, spec.width) for text in texts]))
    return stack(hidden, as_step(runs), cache.tensor, **(extras if spec.cross_attention else {})).numpy()


@settings(max_examples=20)
@given(stacks(), TEXTS)
def test_any_stack_equals_the_portable_one(stack, texts):
    spec, vectors = stack
    native, portable = (decode(random_stack(spec, backend, "float32", vectors), texts) for backend in BACKENDS)
    assert relative_error(native, portable) < 1e-4


@settings(max_examples=30)
@given(stacks(), st.sampled_from(["float32", "float16", "bfloat16", "int8"]), TEXTS)
def test_batching_changes_no_bit(stack, weight_format, texts):
    stack = random_stack(stack[0], NATIVE, weight_format, stack[1])
    alone = np.concatenate([decode(stack, [text]) for text in texts if text.wanted])
    assert np.isfinite(alone).all()
    np.testing.assert_array_equal(decode(stack, texts), alone)


@pytest.mark.parametrize(("weight_format", "error"), [("float16", 2e-3), ("bfloat16", 0.02), ("int8", 0.04)])
def test_a_cache_of_16_bits_is_read_as_it_was_written(weight_format, error):
    texts = [Text(3, False, 3, prompt) for prompt in range(3)]
    native, portable = (
        decode(random_stack(DECODER, backend, weight_format, ["position_bias"]), texts) for backend in BACKENDS
    )
    assert relative_error(native, portable) < error


def run_decoder(spec=DECODER, vectors=("position_bias",), **changes):
    stack = random_stack(spec, NATIVE, "float32", vectors)
    arrays = {"cross_block_tables": ints([1, 2]), "cross_lengths": ints(40)} | changes
    extras = {name: as_tensor(array) for name, array in arrays.items() if array is not None}
    cache = KVCache(stack.cache_spec(), 3, NATIVE.place)
    return stack(as_tensor(normal(0, 2, spec.width)), as_step([Run([0, 0], 0, [0], 1)]), cache.tensor, **extras)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"cross_lengths": None}, "cross_lengths is missing"),
        ({"cross_lengths": ints(0)}, "cross_lengths must be positive"),
        ({"cross_lengths": ints(65)}, "does not fit its cross block table"),
        ({"cross_lengths": ints(2**31 - 1)}, "does not fit its cross block table"),
        ({"cross_lengths": ints(1, 1)}, r"cross_lengths must have shape \[1\]"),
        ({"cross_block_tables": ints([1, 3])}, "block 3 is outside the cache"),
        ({"cross_block_tables": ints([-1, 2])}, "block -1 is outside the cache"),
        ({"cross_block_tables": np.array([[1, 2]])}, "cross_block_tables must be int32"),
        ({"vectors": ()}, "position_bias is missing"),
        ({"spec": SMALL_STACK, "vectors": ()}, "unknown or repeated tensor 'cross_block_tables'"),
        ({"spec": replace(DECODER, keeps_cache=False)}, "must keep its cache"),
        ({"spec": replace(DECODER, layer_specs=(LayerSpec(30, "relu", parallel_residual=True),))}, "parallel residual"),
    ],
)
def test_a_bad_decoder_step_is_named(changes, message):
    with pytest.raises(OSError, match=message):
        run_decoder(**changes)


@pytest.mark.parametrize(
    ("layer", "shape", "run", "message"),
    [
        (1, (2, 24), Run([0, 0], 0, [0], 0), "cache_layer must be from 0 to 1"),
        (0, (2, 25), Run([0, 0], 0, [0], 0), r"keys_and_values must have shape \[any, 24\]"),
        (0, (3, 24), Run([0, 0], 0, [0], 0), "offsets must run from 0 to the number of tokens"),
        (0, (2, 24), Run([0, 0], 31, [0], 0), "does not fit its block table"),
        (0, (2, 24), Run([0, 0], 31, [0, 3], 0), "block 3 is outside the cache"),
    ],
)
def test_a_bad_write_is_named_and_writes_nothing(layer, shape, run, message):
    stack = random_stack(replace(DECODER, first_cache_layer=1), NATIVE, "float32", ["position_bias"])
    cache = as_tensor(np.zeros((2, 3, *stack.cache_spec().block_shape), np.float32))
    with pytest.raises(OSError, match=message):
        stack.write_cache(layer, as_tensor(normal(0, *shape)), as_step([run]), cache)
    assert not cache.numpy().any()
