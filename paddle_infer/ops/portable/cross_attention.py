"""Attention to a memory that is given whole."""

import paddle
from paddle import Tensor

from paddle_infer.ops.portable.dense import normalize
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.specs import CrossAttentionSpec


def cross_attend(
    spec: CrossAttentionSpec, weights: PlainWeights, queries: Tensor, memory: Tensor, spans: Tensor
) -> Tensor:
    def by_head(rows: Tensor, norm: str) -> Tensor:
        heads = rows.reshape([-1, spec.heads, spec.head_size])
        return normalize(heads, spec.norm, weights, norm).transpose([1, 0, 2])

    keys, values = paddle.split(memory, 2, axis=1)
    scores = paddle.matmul(by_head(queries, "query_norm"), by_head(keys, "key_norm"), transpose_y=True)
    rows = paddle.arange(paddle.shape(memory)[0], dtype="int64")
    first, count = paddle.split(spans.astype("int64"), 2, axis=1)
    visible = paddle.logical_and(rows >= first, rows < first + count).astype("float32")
    scores = scores * spec.head_size**-0.5 + (visible - 1) * 1e30
    probabilities = paddle.exp(scores - scores.max(-1, keepdim=True))
    probabilities = probabilities / probabilities.sum(-1, keepdim=True) * visible
    return paddle.matmul(probabilities, by_head(values, "")).transpose([1, 0, 2]).reshape([-1, spec.inner_width])
