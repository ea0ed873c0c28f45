"""Binds the portable ops to their weights."""

import functools
from collections.abc import Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Array, Step
from paddle_infer.card import CacheSpec
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.backend import CrossAttentionOp, EmbedOp, LinearOp, TransformerOp, Weights
from paddle_infer.ops.host import CPU
from paddle_infer.ops.paddle_internals import Place
from paddle_infer.ops.portable.attention import PagedAttention
from paddle_infer.ops.portable.cross_attention import cross_attend
from paddle_infer.ops.portable.dense import activate, normalize, project
from paddle_infer.ops.portable.sampling import draw_token, draw_tokens
from paddle_infer.ops.portable.transformer import StackPass
from paddle_infer.ops.portable.weights import PlainWeights
from paddle_infer.query import Draw
from paddle_infer.specs import AllReduce, CrossAttentionSpec, LinearSpec, TransformerSpec, WeightFormat


class PortableBackend:
    name = "portable"
    instruction_set: str | None = None
    reads_on_device = False

    def __init__(self, place: Place = CPU) -> None:
        self.place = place

    def use_threads(self, threads: int) -> None:
        paddle_internals.set_num_threads(threads)

    def new_weights(self, weight_format: WeightFormat, layers: int = 1) -> Weights:
        return PlainWeights(weight_format, layers, self.place)

    def cache_spec(self, spec: TransformerSpec, dtype: str) -> CacheSpec:
        # Always float32, since Paddle's CPU build cannot gather 16-bit floats.
        return CacheSpec(spec.cache_layers, (BLOCK_TOKENS, 2 * spec.kv_heads * spec.head_size), "float32")

    def embed(self, spec: LinearSpec, weights: Weights) -> EmbedOp:
        assert isinstance(weights, PlainWeights)

        def run(ids: Tensor, overrides: Tensor | None) -> Tensor:
            rows = weights.matrix("matrix.weight", rows=paddle.clip(ids, min=0))
            if (factors := weights.vector("row_factors")) is not None:
                rows = rows * factors
            if overrides is None:
                return rows
            given = paddle.gather(overrides, paddle.clip(-1 - ids, min=0))
            return paddle.where((ids < 0).unsqueeze(1).tile([1, spec.inputs]), given, rows)

        return run

    def linear(self, spec: LinearSpec, weights: Weights) -> LinearOp:
        assert isinstance(weights, PlainWeights)

        def run(hidden: Tensor) -> Tensor:
            normed = normalize(hidden, spec.norm, weights, "norm")
            return activate(project(normed, weights, "matrix"), spec.activation, spec.gated)

        return run

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        assert isinstance(weights, PlainWeights)
        if rotary := spec.kind.rotary:
            for name, frequencies in rotary.tables().items():
                weights.store_vector(name, 0, np.array(frequencies, np.float32))

        def run(hidden: Tensor, step: Step[Tensor], cache: Tensor, **extras: Tensor) -> Tensor:
            return StackPass(spec, weights, all_reduce, step, cache, extras).run(hidden)

        return run

    def write_cache(
        self,
        spec: TransformerSpec,
        weight_format: WeightFormat,
        layer: int,
        keys_and_values: Tensor,
        step: Step[Tensor],
        cache: Tensor,
    ) -> Tensor:
        return PagedAttention(spec, step, cache).write(layer, keys_and_values)

    def cross_attention(self, spec: CrossAttentionSpec, weights: Weights) -> CrossAttentionOp:
        assert isinstance(weights, PlainWeights)
        return functools.partial(cross_attend, spec, weights)

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        return [draw_token(logits[draw.row], draw) for draw in draws]

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        return draw_tokens(logits, draws)
