"""PaddleNLP's two padding ops: a CUDA kernel each on a GPU, and stock Paddle ops elsewhere and under `to_static`.

Values are checked in eager mode only: while a program is traced there are none yet. The kernels have not run on a GPU.
"""

import numpy as np
import paddle

from paddle_infer.batch import Array
from paddle_infer.errors import RequestError
from paddle_infer.ops import gpu, paddle_internals
from paddle_infer.ops.library import MissingCudaError, MissingLibraryError, require_cuda_ops
from paddle_infer.ops.transfers import download

_INTEGERS = (paddle.int32, paddle.int64)
_FLOATS = (paddle.float32, paddle.float16, paddle.bfloat16)
_NO_GPU = -1


def get_padding_offset(
    input_ids: paddle.Tensor, cum_offsets: paddle.Tensor, token_num: paddle.Tensor, seq_len: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    """Removes the padding from right-padded `input_ids` [batch, width].

    `seq_len` has each row's length, `cum_offsets` is `cumsum(width - seq_len)` and `token_num` is `sum(seq_len)`.
    Returns the real ids end to end [tokens], the padding before each row [batch], and the padding before each
    token [tokens]: packed token i was at `i + padding_offset[i]` in the flattened batch.
    """
    # No early return here or in rebuild_padding: `to_static` would evaluate its condition first of all.
    results = None
    if paddle.in_dynamic_mode():
        lengths = _checked_lengths("seq_len", seq_len, input_ids)
        _check_equal(
            "cum_offsets", cum_offsets, np.cumsum(input_ids.shape[1] - lengths), "cumsum(input_ids.shape[1] - seq_len)"
        )
        _check_equal("token_num", token_num, lengths.sum(keepdims=True), "sum(seq_len)")
        if input_ids.dtype in _INTEGERS and _kernels_take(input_ids, cum_offsets, seq_len):
            results = _run("remove_padding", input_ids, cum_offsets, seq_len, int(lengths.sum()))
    ids, before_row, before_token = results or _stock_removal(input_ids, cum_offsets, seq_len)
    return ids, before_row, before_token


def rebuild_padding(
    tmp_out: paddle.Tensor, padding_offset: paddle.Tensor, seq_lens: paddle.Tensor, input_ids: paddle.Tensor
) -> paddle.Tensor:
    """Each row's last token [batch, hidden], from the packed `tmp_out` [tokens, hidden]. An empty row gives zeros.

    Despite its name, which is PaddleNLP's, `padding_offset` is the padding before each row: the second result of
    `get_padding_offset`. Of `input_ids`, only the shape counts.
    """
    last = None
    if paddle.in_dynamic_mode():
        lengths = _checked_lengths("seq_lens", seq_lens, input_ids)
        padding = input_ids.shape[1] - lengths
        _check_equal(
            "padding_offset", padding_offset, np.cumsum(padding) - padding, "the second result of get_padding_offset"
        )
        _check_tensor("tmp_out", tmp_out)
        if tmp_out.ndim != 2 or tmp_out.shape[0] != lengths.sum():
            raise RequestError(
                f"tmp_out must have the shape [{lengths.sum()}, hidden], a row for each token that seq_lens counts, "
                f"not {list(tmp_out.shape)}."
            )
        # The kernel has no gradient.
        if tmp_out.dtype in _FLOATS and tmp_out.stop_gradient and _kernels_take(tmp_out, padding_offset, seq_lens):
            last = _run("last_tokens", tmp_out, padding_offset, seq_lens, input_ids.shape[1])[0]
    return _stock_last_tokens(tmp_out, padding_offset, seq_lens, input_ids) if last is None else last


def _stock_removal(
    input_ids: paddle.Tensor, cum_offsets: paddle.Tensor, seq_len: paddle.Tensor
) -> tuple[paddle.Tensor, paddle.Tensor, paddle.Tensor]:
    width = paddle.shape(input_ids)[1].astype("int64")
    row_lengths = seq_len.astype("int64").reshape([-1])
    before_row = (cum_offsets.astype("int64").reshape([-1]) - (width - row_lengths)).astype(seq_len.dtype)
    real = paddle.nonzero(paddle.arange(width, dtype="int64").unsqueeze(0) < row_lengths.unsqueeze(1))
    return paddle.gather_nd(input_ids, real), before_row, paddle.gather(before_row, real[:, 0])


def _stock_last_tokens(
    tmp_out: paddle.Tensor, padding_offset: paddle.Tensor, seq_lens: paddle.Tensor, input_ids: paddle.Tensor
) -> paddle.Tensor:
    batch, width = (paddle.shape(input_ids)[axis].astype("int64") for axis in (0, 1))
    row_lengths = seq_lens.astype("int64").reshape([-1])
    ends = paddle.arange(batch, dtype="int64") * width - padding_offset.astype("int64").reshape([-1]) + row_lengths
    # With a row of zeros put first, a row's end is the index of its last token, and an empty row can point at zeros.
    # The CPU has no float16 gather.
    dtype = "float32" if paddle_internals.dtype_name(tmp_out) == "float16" else tmp_out.dtype
    rows = paddle.concat([paddle.zeros([1, paddle.shape(tmp_out)[1]], dtype), tmp_out.astype(dtype)])
    return paddle.gather(rows, ends * (row_lengths > 0).astype("int64")).astype(tmp_out.dtype)


def _gpu_of(tensor: paddle.Tensor) -> int:
    return int(tensor.place.gpu_device_id()) if tensor.place.is_gpu_place() else _NO_GPU


def _kernels_take(*tensors: paddle.Tensor) -> bool:
    """Whether the tensors are all on one GPU, and the kernels are built for it. Stock ops give the same results."""
    index, *others = {_gpu_of(tensor) for tensor in tensors}
    if others or index == _NO_GPU:
        return False
    try:
        require_cuda_ops(index)
    except (MissingCudaError, MissingLibraryError):
        return False
    return True


def _run(
    op: str, rows: paddle.Tensor, offsets: paddle.Tensor, lengths: paddle.Tensor, size: int
) -> list[paddle.Tensor]:
    with gpu.on_device(gpu.gpu_place(_gpu_of(rows))):
        tensors = [tensor.contiguous() for tensor in (rows, offsets.reshape([-1]), lengths.reshape([-1]))]
        outputs: list[paddle.Tensor] = paddle_internals.run_custom_op(f"paddle_infer_{op}", *tensors, size)
    return outputs


def _check_tensor(name: str, value: object) -> None:
    if not isinstance(value, paddle.Tensor):
        raise RequestError(f"{name} must be a Paddle tensor, not {type(value).__name__}. Use paddle.to_tensor.")


def _integers(name: str, tensor: paddle.Tensor) -> Array:
    _check_tensor(name, tensor)
    if tensor.dtype not in _INTEGERS:
        raise RequestError(f"{name} must be int32 or int64, not {tensor.dtype}.")
    return download(tensor).astype(np.int64).reshape(-1)


def _checked_lengths(name: str, tensor: paddle.Tensor, input_ids: paddle.Tensor) -> Array:
    _check_tensor("input_ids", input_ids)
    if input_ids.ndim != 2 or 0 in input_ids.shape:
        raise RequestError(
            f"input_ids must have the shape [batch, width] and not be empty, not {list(input_ids.shape)}."
        )
    batch, width = input_ids.shape
    lengths = _integers(name, tensor)
    if len(lengths) != batch:
        raise RequestError(f"{name} must have a length for each of the {batch} rows of input_ids, not {len(lengths)}.")
    if lengths.min() < 0 or lengths.max() > width:
        raise RequestError(f"{name} must lie between 0 and the width of input_ids, {width}, not {lengths}.")
    return lengths


def _check_equal(name: str, tensor: paddle.Tensor, expected: Array, meaning: str) -> None:
    found = _integers(name, tensor)
    if not np.array_equal(found, expected):
        raise RequestError(f"{name} must be {meaning}, here {expected}, not {found}.")
