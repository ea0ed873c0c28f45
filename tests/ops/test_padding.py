"""PaddleNLP's padding ops against plain loops."""

import numpy as np
import paddle
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from paddle.static import InputSpec

from paddle_infer import RequestError, get_padding_offset, rebuild_padding


def tensor(values, dtype="int32"):
    return paddle.to_tensor(values, dtype)


def both_ops(input_ids, lengths, hidden):
    cum_offsets = paddle.cumsum(paddle.shape(input_ids)[1].astype("int32") - lengths)
    ids, before_row, before_token = get_padding_offset(input_ids, cum_offsets, lengths.sum(), lengths)
    return ids, before_row, before_token, rebuild_padding(hidden, before_row, lengths, input_ids)


@pytest.fixture(scope="module")
def traced():
    specs = [InputSpec([None, None], "int64"), InputSpec([None, 1], "int32"), InputSpec([None, None], "float32")]
    return paddle.jit.to_static(both_ops, input_spec=specs, full_graph=True)


def test_worked_example():
    input_ids, lengths = tensor([[5, 6, 0], [7, 8, 9], [4, 0, 0]], "int64"), tensor([2, 3, 1])
    ids, before_row, before_token = get_padding_offset(input_ids, tensor([1, 1, 3]), tensor([6], "int64"), lengths)
    assert (ids.tolist(), ids.dtype) == ([5, 6, 7, 8, 9, 4], paddle.int64)
    assert (before_row.tolist(), before_row.dtype) == ([0, 1, 1], paddle.int32)
    assert (before_token.tolist(), before_token.dtype) == ([0, 0, 1, 1, 1, 1], paddle.int32)
    for dtype in ("float32", "float16", "bfloat16"):
        last = rebuild_padding(tensor(list(range(6))).astype(dtype).unsqueeze(1), before_row, lengths, input_ids)
        assert (last.astype("float32").tolist(), last.dtype) == ([[1], [4], [5]], getattr(paddle, dtype))


@settings(max_examples=40)
@given(lengths=st.lists(st.integers(0, 6), min_size=1, max_size=5), spare=st.integers(0, 2))
@example(lengths=[0, 0], spare=2)
def test_ops_equal_plain_loops_eagerly_and_traced(traced, lengths, spare):
    random = np.random.default_rng(0)
    width = max(max(lengths) + spare, 1)
    input_ids = random.integers(-5, 100, (len(lengths), width))
    hidden = random.normal(size=(sum(lengths), 3)).astype(np.float32)
    ids, before_row, before_token, last = [], [], [], []
    for number, length in enumerate(lengths):
        before_row.append(number * width - len(ids))
        before_token += [before_row[-1]] * length
        ids += input_ids[number, :length].tolist()
        last.append(hidden[len(ids) - 1].tolist() if length else [0, 0, 0])
    for function in (both_ops, traced):
        found = function(tensor(input_ids, "int64"), tensor(lengths).unsqueeze(1), tensor(hidden, "float32"))
        assert [each.tolist() for each in found] == [ids, before_row, before_token, last]


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("input_ids", np.zeros((2, 3), np.int64), "input_ids must be a Paddle tensor"),
        ("input_ids", tensor([1, 2, 3]), r"\[batch, width\]"),
        ("seq_len", tensor([2]), "each of the 2 rows"),
        ("seq_len", tensor([2, 4]), "between 0 and the width"),
        ("seq_len", tensor([-1, 1]), "between 0 and the width"),
        ("seq_len", tensor([2, 1], "float32"), "int32 or int64"),
        ("cum_offsets", tensor([0, 1]), r"cum_offsets must be cumsum.*\[1 3\]"),
        ("token_num", tensor(6), "token_num must be sum"),
    ],
)
def test_get_padding_offset_names_a_bad_argument(name, value, message):
    good = {"input_ids": paddle.ones([2, 3], "int64"), "cum_offsets": tensor([1, 3]), "token_num": tensor(3)}
    with pytest.raises(RequestError, match=message):
        get_padding_offset(**good | {"seq_len": tensor([2, 1]), name: value})


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("padding_offset", tensor([0, 0, 1]), "second result of get_padding_offset"),
        ("tmp_out", paddle.ones([6, 4]), r"\[3, hidden\]"),
        ("seq_lens", tensor([2, 1, 1]), "each of the 2 rows"),
    ],
)
def test_rebuild_padding_names_a_bad_argument(name, value, message):
    good = {"tmp_out": paddle.ones([3, 4]), "padding_offset": tensor([0, 1]), "seq_lens": tensor([2, 1])}
    with pytest.raises(RequestError, match=message):
        rebuild_padding(**good | {"input_ids": paddle.ones([2, 3], "int64"), name: value})
