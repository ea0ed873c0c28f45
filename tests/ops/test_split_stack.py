"""The stack in parts, with an all-reduce between them."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer.ops.native.weights import run_op
from paddle_infer.specs import Shard
from tests.ops.test_native_equals_portable import BACKENDS, stacks
from tests.support.oracle import relative_error
from tests.support.shards import Ranks
from tests.support.stacks import SMALL_STACK, random_stack, run_in_two_steps

NATIVE = BACKENDS[0]


@settings(max_examples=20)
@given(stacks(), st.integers(2, 3), st.lists(st.integers(1, 40), min_size=1, max_size=2))
def test_any_stack(stack, size, lengths):
    spec, vectors = stack
    spec = replace(spec, heads=size * spec.heads, kv_heads=size * spec.kv_heads)

    def run(each):
        return run_in_two_steps(each, lengths, [0] * len(lengths))

    whole = run(random_stack(spec, NATIVE, "float32", vectors))
    for backend in BACKENDS:
        ranks = Ranks(size, backend)
        shards = [random_stack(spec, backend, "float32", vectors, shard=shard) for shard in ranks.shards]
        assert relative_error(ranks.run(run, shards), whole) < 1e-4, backend.name


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("layer=1", "layer=2", "transformer: option layer must be from 0 to 1, not '2'"),
        ("layer=1", "layer=-1", "transformer: option layer must be from 0 to 1"),
        ("layer=1", "layer=", "transformer: option layer must be from 0 to 1"),
        ("=attention layer", "=all layer", "unknown or repeated option 'layer'"),
        ("=attention layer", "=neither layer", "option branches cannot be 'neither'"),
        ("=attention layer", "=both layer", "only a parallel residual"),
        ("layer=1 width", "layer=2 width", "add_branch: option layer must be from 0 to 1"),
        ("layer=1 width=20", "layer=1 width=21", "add_branch: post_norm.weight must have shape"),
    ],
)
def test_bad_options_are_named(monkeypatch, old, new, message):
    stack = random_stack(SMALL_STACK, NATIVE, "float32", ["attention.post_norm.weight"], shard=Shard(0, 2))
    monkeypatch.setattr(
        "paddle_infer.ops.native.stack.run_op", lambda *given: run_op(*given[:-1], given[-1].replace(old, new))
    )
    with pytest.raises(OSError, match=message):
        run_in_two_steps(stack, [3], [0])


@pytest.mark.parametrize("sums", [np.ones((2, 4), "float32"), np.ones((3, 5), "float32"), np.ones((3, 4))])
def test_sums_that_do_not_fit_are_refused(sums):
    with pytest.raises(OSError, match="add_branch: sums must"):
        inputs = (paddle.ones([3, 4]), paddle.to_tensor(sums), [paddle.ones([1, 4])])
        run_op("paddle_infer_add_branch", *inputs, "layers=1 layer=0 width=4 tensors=post_norm.weight")
