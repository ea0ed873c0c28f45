"""Cross-attention and a feed-forward as layers of their own, for what lies before or between fused stacks."""

from dataclasses import replace

import paddle
from paddle import Tensor

from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import FusedLayer, norm_slots
from paddle_infer.layers.parallel_linear import ColumnParallelLinear, RowParallelLinear
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import CrossAttentionSpec, LinearSpec, Shard, WeightFormat


class _Heads(FusedLayer):
    def __init__(self, spec: CrossAttentionSpec, backend: Backend) -> None:
        super().__init__(backend, "float32")
        self.spec = spec

    def slots(self) -> dict[str, Slot]:
        return norm_slots("query_norm", self.spec.head_size) | norm_slots("key_norm", self.spec.head_size)

    def bind(self) -> None:
        self._attend = self.backend.cross_attention(self.spec, self.weights)

    def forward(self, queries: Tensor, memory: Tensor, spans: Tensor) -> Tensor:
        return self._attend(queries, memory, spans)


def memory_projection(
    spec: CrossAttentionSpec, width: int, backend: Backend, weight_format: WeightFormat, shard: Shard
) -> ColumnParallelLinear:
    """Makes the keys and values of the shard's heads."""
    keys_and_values = LinearSpec(width, 2 * spec.inner_width)
    return ColumnParallelLinear(keys_and_values, backend, weight_format, shard, spec.head_size, parts=2)


class CrossAttention(paddle.nn.Layer):
    """Attends to a memory whose rows are keys and then values. Whoever owns the memory projects it, once."""

    def __init__(
        self, spec: CrossAttentionSpec, width: int, backend: Backend, weight_format: WeightFormat, shard: Shard
    ) -> None:
        super().__init__()
        storage = (backend, weight_format, shard)
        self.query = ColumnParallelLinear(LinearSpec(width, spec.inner_width, norm=spec.norm), *storage, spec.head_size)
        self.heads = _Heads(replace(spec, heads=spec.heads // shard.size), backend)
        self.output = RowParallelLinear(spec.inner_width, width, *storage, spec.head_size)

    def forward(self, hidden: Tensor, memory: Tensor, spans: Tensor | None = None) -> Tensor:
        """`spans` is each token's first row of the memory and its number of rows; by default, all of it."""
        if spans is None:
            column = [hidden.shape[0], 1]
            spans = paddle.concat([paddle.zeros(column, "int32"), paddle.full(column, memory.shape[0], "int32")], 1)
        return self.output(self.heads(self.query(hidden), memory, spans))


class FeedForward(paddle.nn.Layer):
    def __init__(self, spec: LinearSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        """`spec` is that of the first product."""
        super().__init__()
        self.input = ColumnParallelLinear(spec, backend, weight_format, shard)
        self.output = RowParallelLinear(spec.outputs, spec.inputs, backend, weight_format, shard)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.output(self.input(hidden))
