"""The stack of layers, one stock op at a time. This is the plainest statement of what the native op does."""

from collections.abc import Mapping

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.ops.backend import sums_branches_together
from paddle_infer.ops.portable.attention import PagedAttention, rotate
from paddle_infer.ops.portable.dense import activate, normalize, project
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.specs import AllReduce, TransformerSpec


class StackPass:
    """One step's way through the stack or, with `all_reduce`, through one rank's part of every layer."""

    def __init__(
        self,
        spec: TransformerSpec,
        weights: PlainWeights,
        all_reduce: AllReduce | None,
        step: Step[Tensor],
        cache: Tensor,
        extras: Mapping[str, Tensor],
    ) -> None:
        self._spec, self._kind, self._weights, self._all_reduce = spec, spec.kind, weights, all_reduce
        self._wanted_rows, self._extras = step.wanted_rows, extras
        self._attention = PagedAttention(spec, step, cache)
        self._sums_together = all_reduce and sums_branches_together(spec, lambda name: weights.vector(name) is not None)
        if rotary := self._kind.rotary:
            positions = step.positions.astype("float32").reshape([-1, 1, 1])
            if rotary.axes:
                axes = paddle.cast(weights.vector("rotary_axes"), "int64")
                positions = paddle.gather(extras["rotary_positions"], axes, axis=1).astype("float32").unsqueeze(1)
            angles = positions * weights.vector("rotary_frequencies")
            if rotary.long:
                is_long = (positions < 0).astype("float32")
                angles = angles * (1 - is_long) + is_long * (-1 - positions) * weights.vector("long_rotary_frequencies")
            size = 2 * len(rotary.frequencies)
            self._rotation = (paddle.cos(angles) * rotary.scale, paddle.sin(angles) * rotary.scale, size)

    def run(self, hidden: Tensor) -> Tensor:
        for layer in range(self._spec.layers):
            for branch in self._spec.branches:
                hidden = self._run_branch(hidden, branch, layer)
        return hidden

    def _run_branch(self, hidden: Tensor, branch: str, layer: int) -> Tensor:
        attends = branch == "attention"
        if attends or not self._kind.parallel_residual:
            self._normed = self._norm(hidden, f"{branch}.norm", layer)
        expanded = project(self._normed, self._weights, f"{branch}.input", layer)
        if attends:
            inner = self._attend(expanded, layer)
        elif branch == "cross_attention":
            inner = self._cross_attend(expanded, layer)
        else:
            inner = activate(expanded, self._kind.activation, self._kind.gated)
        if attends and layer == self._spec.layers - 1:
            hidden, self._normed, inner = (paddle.gather(x, self._wanted_rows) for x in (hidden, self._normed, inner))
        output = project(inner, self._weights, f"{branch}.output", layer)
        if self._sums_together:
            if attends:
                self._attention_output = output  # It waits for the feed-forward's all-reduce.
                return hidden
            output = self._attention_output + output
        result = self._norm(self._all_reduce(output) if self._all_reduce else output, f"{branch}.branch_norm", layer)
        return self._norm(hidden + result, f"{branch}.post_norm", layer)

    def _attend(self, qkv: Tensor, layer: int) -> Tensor:
        spec = self._spec
        heads = qkv.reshape([-1, spec.heads + 2 * spec.kv_heads, spec.head_size])
        queries, keys, values = paddle.split(heads, [spec.heads, spec.kv_heads, spec.kv_heads], axis=1)
        queries, keys = self._norm(queries, "query_norm", layer), self._norm(keys, "key_norm", layer)
        if self._kind.rotary:
            queries, keys = rotate(queries, *self._rotation), rotate(keys, *self._rotation)
        self._attention.write(layer, paddle.concat([keys, values], axis=1).flatten(1))
        return self._attention.attend(layer, queries, self._weights.vector("position_bias", layer))

    def _cross_attend(self, queries: Tensor, layer: int) -> Tensor:
        rows = self._wanted_rows if layer == self._spec.layers - 1 else None
        tables, lengths = self._extras["cross_block_tables"], self._extras["cross_lengths"]
        return self._attention.cross_attend(layer, queries, rows, tables, lengths)

    def _norm(self, rows: Tensor, name: str, layer: int) -> Tensor:
        return normalize(rows, self._spec.norm, self._weights, name, layer)
