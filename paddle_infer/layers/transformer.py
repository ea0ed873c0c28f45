"""The one block that serves every family."""

from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.config import CacheSpec, TransformerSpec, WeightFormat
from paddle_infer.layers.fused import FusedLayer, matrix_slots, norm_slots
from paddle_infer.ops.backend import Backend


class FusedMultiTransformer(FusedLayer):
    """All layers of a stack, over packed tokens and a paged cache."""

    def __init__(self, spec: TransformerSpec, backend: Backend, weight_format: WeightFormat) -> None:
        super().__init__(backend, weight_format, spec.layers)
        self.spec = spec

    def slots(self) -> dict[str, Slot]:
        spec = self.spec
        width, layers = spec.width, spec.layers
        queries, keys = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        slots = {
            **matrix_slots("attention.input", (queries, keys, keys), width, layers),
            **matrix_slots("attention.output", (width,), queries, layers),
            **matrix_slots("feed_forward.input", (spec.intermediate,), width, layers, spec.gated),
            **matrix_slots("feed_forward.output", (width,), spec.intermediate, layers),
            **norm_slots("query_norm", spec.head_size, layers),
            **norm_slots("key_norm", spec.head_size, layers),
        }
        for branch in ("attention", "feed_forward"):
            for norm in ("norm", "branch_norm", "post_norm"):
                slots |= norm_slots(f"{branch}.{norm}", width, layers)
        return slots

    def cache_spec(self) -> CacheSpec:
        dtype = "float32" if self.weights.weight_format == "float32" else "float16"
        return self.backend.cache_spec(self.spec, dtype)

    def bind(self) -> None:
        self._transformer = self.backend.transformer(self.spec, self.weights)

    def forward(self, hidden: Tensor, step: Step[Tensor], cache: Tensor) -> Tensor:
        """Returns the step's wanted rows, and writes its keys and values into `cache`."""
        return self._transformer(hidden, step, cache)
