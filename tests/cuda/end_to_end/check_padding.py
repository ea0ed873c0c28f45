"""The padding ops' kernels against their stock ops, which tests/ops/test_padding.py compares with plain loops."""

from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_infer import get_padding_offset, rebuild_padding
from paddle_infer.ops import padding
from paddle_infer.ops.library import MissingCudaError, load_library

run_op = paddle._C_ops._run_custom_op
BOTH_KERNELS = ["paddle_infer_remove_padding", "paddle_infer_last_tokens"]


def arguments(lengths=(2, 0, 5, 1), ids_type="int64", lengths_type="int32", hidden_type="float32"):
    """Neither the ids nor the hidden states are contiguous."""
    random = np.random.default_rng(0)
    input_ids = paddle.to_tensor(random.integers(-9, 999, (len(lengths), 7))).astype(ids_type)[:, 1:6]
    hidden = paddle.to_tensor(random.normal(size=(3, sum(lengths))), "float32").astype(hidden_type).T
    return input_ids, paddle.to_tensor(lengths, lengths_type).unsqueeze(1), hidden


def both_ops(input_ids, lengths, hidden):
    ids, of_rows, of_tokens = get_padding_offset(input_ids, paddle.cumsum(5 - lengths), lengths.sum(), lengths)
    results = ids, of_rows, of_tokens, rebuild_padding(hidden, of_rows, lengths, input_ids)
    return [(each.dtype, each.shape, each.stop_gradient, each.numpy().tolist()) for each in results]


def kernels_used(tensors, gpu_of=lambda tensor: 0):
    """Checks that the results are the same as off the GPU."""
    expected = both_ops(*tensors)
    with (
        mock.patch.object(padding, "_gpu_of", gpu_of),
        mock.patch.object(paddle._C_ops, "_run_custom_op", wraps=run_op) as spy,
    ):
        assert both_ops(*tensors) == expected
    return [call.args[0] for call in spy.call_args_list]


@pytest.mark.parametrize("lengths", [(2, 0, 5, 1), (5,), (0, 0)])
@pytest.mark.parametrize(
    "types", [("int64", "int32", "float32"), ("int32", "int64", "float16"), ("int64", "int64", "bfloat16")]
)
def test_kernels_equal_stock_ops(lengths, types):
    assert kernels_used(arguments(lengths, *types)) == BOTH_KERNELS


def test_stock_ops_do_what_the_kernels_cannot():
    assert kernels_used(arguments(ids_type="float32", hidden_type="float64")) == []
    assert kernels_used(arguments(), gpu_of=lambda tensor: tensor.ndim) == []
    input_ids, lengths, hidden = arguments()
    hidden.stop_gradient = False
    assert kernels_used((input_ids, lengths, hidden)) == BOTH_KERNELS[:1]
    with mock.patch.object(padding, "require_cuda_ops", side_effect=MissingCudaError("Not built")):
        assert kernels_used(arguments()) == []


def test_ops_check_shapes_themselves():
    load_library()
    rows, two, three = paddle.ones([2, 3], "int64"), paddle.ones([2], "int32"), paddle.ones([3], "int32")
    for op, inputs, message in [
        (BOTH_KERNELS[0], (rows, two, three, 2), r"lengths must have shape \[2\]"),
        (BOTH_KERNELS[0], (rows, two, two, 7), "tokens must be 0 to 6"),
        (BOTH_KERNELS[1], (rows.astype("float32"), three, two, 3), r"padding_of_rows must have shape \[2\]"),
    ]:
        with pytest.raises((OSError, RuntimeError, ValueError), match=message):
            run_op(op, *inputs)
