"""The one block that serves every family."""

from dataclasses import replace

from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.card import CacheSpec
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import FusedLayer, matrix_slots, norm_slots
from paddle_infer.layers.sharding import column_slots, part_of, row_slots
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import WHOLE, Shard, TransformerSpec, WeightFormat


class FusedMultiTransformer(FusedLayer):
    """A stack whose layers are of one kind, as one op call over packed tokens and a paged cache."""

    def __init__(
        self, spec: TransformerSpec, backend: Backend, weight_format: WeightFormat, shard: Shard = WHOLE
    ) -> None:
        """`self.spec` has only the shard's own heads and its part of the feed-forward's width."""
        super().__init__(backend, weight_format, spec.layers)
        self._whole, self._shard = spec, shard
        own_heads = replace(spec, heads=spec.heads // shard.size, kv_heads=spec.kv_heads // shard.size)
        self.spec = own_heads.with_layers(intermediate=len(part_of(shard, spec.kind.intermediate)))

    def slots(self) -> dict[str, Slot]:
        spec, shard = self._whole, self._shard
        width, layers, kind = spec.width, spec.layers, spec.kind
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        qkv, expanded = (queries, keys, keys), (kind.intermediate,) * (2 if kind.gated else 1)
        expansion = matrix_slots("feed_forward.input", (kind.intermediate,), width, layers, kind.gated)
        slots = {
            **column_slots(matrix_slots("attention.input", qkv, width, layers), shard, qkv, spec.head_size),
            **row_slots(matrix_slots("attention.output", (width,), queries, layers), shard, spec.head_size),
            **column_slots(expansion, shard, expanded),
            **row_slots(matrix_slots("feed_forward.output", (width,), kind.intermediate, layers), shard),
            **norm_slots("query_norm", spec.head_size, layers),
            **norm_slots("key_norm", spec.head_size, layers),
        }
        if spec.position_bias_reach:
            columns = 2 * spec.position_bias_reach + 1
            table = (spec.heads * columns,)
            slots |= column_slots({"position_bias": Slot(table, layers=layers)}, shard, table, columns)
        if spec.cross_attention:
            slots |= matrix_slots("cross_attention.input", (queries,), width, layers)
            slots |= matrix_slots("cross_attention.output", (width,), queries, layers)
        for branch in spec.branches:
            for norm in ("norm", "branch_norm", "post_norm"):
                slots |= norm_slots(f"{branch}.{norm}", width, layers)
        return slots

    def cache_spec(self) -> CacheSpec:
        dtype = "float32" if self.weights.weight_format == "float32" else "float16"
        return self.backend.cache_spec(self.spec, dtype)

    def bind(self) -> None:
        all_reduce = self._shard.all_reduce if self._shard.size > 1 else None
        self._transformer = self.backend.transformer(self.spec, self.weights, all_reduce)

    def forward(self, hidden: Tensor, step: Step[Tensor], cache: Tensor, **extras: Tensor) -> Tensor:
        """Returns the step's wanted rows, and writes its keys and values into `cache`.

        `extras` are the inputs that only some stacks take. `Backend.transformer` lists them.
        """
        return self._transformer(hidden, step, cache, **extras)

    def write_cache(self, layer: int, keys_and_values: Tensor, step: Step[Tensor], cache: Tensor) -> Tensor:
        """Stores an encoder's rows for this layer's cross-attention, in the step's blocks. Returns the cache."""
        return self.backend.write_cache(self.spec, self.weights.weight_format, layer, keys_and_values, step, cache)
