"""The stack of layers, one stock op at a time. This is the plainest statement of what the native op does."""

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.ops.backend import sums_branches_together
from paddle_infer.ops.portable.attention import PagedAttention, rotate
from paddle_infer.ops.portable.dense import activate, normalize, project
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.specs import AllReduce, TransformerSpec


def run_transformer(
    spec: TransformerSpec,
    weights: PlainWeights,
    all_reduce: AllReduce | None,
    hidden: Tensor,
    step: Step[Tensor],
    cache: Tensor,
) -> Tensor:
    attention = PagedAttention(spec, step, cache)
    if spec.rotary:
        angles = step.positions.astype("float32").reshape([-1, 1, 1]) * weights.vector("rotary_frequencies")
        scale, size = spec.rotary.scale, 2 * len(spec.rotary.frequencies)
        rotation = (paddle.cos(angles) * scale, paddle.sin(angles) * scale, size)

    def norm(x: Tensor, name: str, layer: int) -> Tensor:
        return normalize(x, spec.norm, weights, name, layer)

    def attend(x: Tensor, layer: int) -> Tensor:
        qkv = project(x, weights, "attention.input", layer)
        heads = qkv.reshape([-1, spec.heads + 2 * spec.kv_heads, spec.head_size])
        queries, keys, values = paddle.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], axis=1)
        queries, keys = norm(queries, "query_norm", layer), norm(keys, "key_norm", layer)
        if spec.rotary:
            queries, keys = rotate(queries, *rotation), rotate(keys, *rotation)
        return attention(layer, queries, keys, values).reshape([-1, spec.heads * spec.head_size])

    def add_branch(x: Tensor, output: Tensor, branch: str, layer: int) -> Tensor:
        result = norm(all_reduce(output) if all_reduce else output, f"{branch}.branch_norm", layer)
        return norm(x + result, f"{branch}.post_norm", layer)

    def feed_forward(x: Tensor, layer: int) -> Tensor:
        expanded = activate(project(x, weights, "feed_forward.input", layer), spec.activation, spec.gated)
        return project(expanded, weights, "feed_forward.output", layer)

    together = all_reduce and sums_branches_together(spec, lambda name: weights.vector(name) is not None)
    for layer in range(spec.layers):
        normed = norm(hidden, "attention.norm", layer)
        attended = attend(normed, layer)
        if layer == spec.layers - 1:
            hidden, normed, attended = (paddle.gather(x, step.wanted_rows) for x in (hidden, normed, attended))
        output = project(attended, weights, "attention.output", layer)
        if together:
            hidden = add_branch(hidden, output + feed_forward(normed, layer), "feed_forward", layer)
            continue
        hidden = add_branch(hidden, output, "attention", layer)
        if not spec.parallel_residual:
            normed = norm(hidden, "feed_forward.norm", layer)
        hidden = add_branch(hidden, feed_forward(normed, layer), "feed_forward", layer)
    return hidden
