"""Linears whose matrices are cut among tensor-parallel ranks. With one rank, they are plain ones."""

from dataclasses import replace

import paddle
from paddle import Tensor

from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import matrix_slots, norm_slots
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.sharding import column_slots, part_of, row_slots
from paddle_infer.ops.backend import Backend
from paddle_infer.quantization import GROUP
from paddle_infer.specs import LinearSpec, Shard, WeightFormat


class ColumnParallelLinear(FusedLinear):
    """Takes whole inputs, and gives the rank's own outputs."""

    def __init__(
        self,
        spec: LinearSpec,
        backend: Backend,
        weight_format: WeightFormat,
        shard: Shard,
        unit: int = GROUP,
        parts: int = 1,
        row_scale: float = 1.0,
    ) -> None:
        """The outputs are `parts` equal runs, such as keys and values. Each is cut at a multiple of `unit`."""
        own = part_of(shard, spec.outputs // parts, unit)
        super().__init__(replace(spec, outputs=parts * len(own)), backend, weight_format, row_scale)
        self._whole, self._shard, self._unit, self._parts = spec, shard, unit, parts

    def slots(self) -> dict[str, Slot]:
        whole = self._whole
        matrix = matrix_slots("matrix", (whole.outputs,), whole.inputs, gated=whole.gated)
        parts = (whole.outputs // self._parts,) * self._parts * (2 if whole.gated else 1)
        return column_slots(matrix, self._shard, parts, self._unit) | norm_slots("norm", whole.inputs)


class GatheredLinear(ColumnParallelLinear):
    """Column-parallel, but every rank gets all outputs. For a vocabulary, it is the head or the embedding."""

    def __init__(
        self, spec: LinearSpec, backend: Backend, weight_format: WeightFormat, shard: Shard, row_scale: float = 1.0
    ) -> None:
        super().__init__(spec, backend, weight_format, shard, row_scale=row_scale)
        self._own = part_of(shard, spec.outputs)

    def forward(self, hidden: Tensor) -> Tensor:
        own = self._linear(hidden)
        if self._shard.size == 1:
            return own
        margins = [0, 0, self._own.start, self._whole.outputs - self._own.stop]
        return self._shard.all_reduce(paddle.nn.functional.pad(own, margins))

    def look_up(self, ids: Tensor, overrides: Tensor | None = None) -> Tensor:
        shard = self._shard
        if shard.size == 1:
            return self._embed(ids, overrides)
        # The first rank also takes the overrides, and the last any id that is too large, for the op to refuse.
        if shard.rank == 0:
            is_own = ids < self._own.stop
        elif shard.rank == shard.size - 1:
            is_own = ids >= self._own.start
        else:
            is_own = paddle.logical_and(ids >= self._own.start, ids < self._own.stop)
        rows = self._embed((ids - self._own.start) * is_own.astype("int32"), overrides)
        return shard.all_reduce(rows * is_own.astype("float32").unsqueeze(1))


class RowParallelLinear(FusedLinear):
    """Takes a column-parallel linear's outputs, and gives every rank the whole product. It has no norm."""

    def __init__(
        self, inputs: int, outputs: int, backend: Backend, weight_format: WeightFormat, shard: Shard, unit: int = GROUP
    ) -> None:
        super().__init__(LinearSpec(len(part_of(shard, inputs, unit)), outputs), backend, weight_format)
        self._inputs, self._shard, self._unit = inputs, shard, unit

    def slots(self) -> dict[str, Slot]:
        return row_slots(matrix_slots("matrix", (self.spec.outputs,), self._inputs), self._shard, self._unit)

    def forward(self, hidden: Tensor) -> Tensor:
        sums = self._linear(hidden)
        return sums if self._shard.size == 1 else self._shard.all_reduce(sums)
