"""The decoder that every family's blueprint builds."""

from dataclasses import replace

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.card import CacheSpec
from paddle_infer.layers.fused import size_in_bytes
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.parallel_linear import GatheredLinear
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.gated_cross_attention import GatedCrossAttention
from paddle_infer.ops.backend import Backend
from paddle_infer.quantization import CODINGS
from paddle_infer.specs import WHOLE, DecoderSpec, LinearSpec, Shard, WeightFormat


def at_least_8_bits(weight_format: WeightFormat) -> WeightFormat:
    """For the matrices where four bits would cost the most quality, or buy no speed."""
    coding = CODINGS.get(weight_format)
    return "int8" if coding and coding.bits < 8 else weight_format


class CausalLM(paddle.nn.Layer):
    """One step: packed tokens and the cache in, logits of the wanted rows out."""

    def __init__(
        self, spec: DecoderSpec, backend: Backend, weight_format: WeightFormat, tied: bool, shard: Shard = WHOLE
    ) -> None:
        super().__init__()
        self.spec, self._shard = spec, shard
        stack, width = spec.transformer, spec.transformer.width

        def linear(inputs: int, outputs: int, matrix_format: WeightFormat) -> FusedLinear:
            return FusedLinear(LinearSpec(inputs, outputs, norm=stack.norm), backend, matrix_format)

        outer_format = at_least_8_bits(weight_format)
        vocabulary = (LinearSpec(spec.embedding_width, spec.vocab_size, norm=stack.norm), backend, outer_format, shard)
        projected = spec.embedding_width != width
        self.head = GatheredLinear(*vocabulary, spec.embedding_scale if tied else 1.0)
        self.embedding = None if tied else GatheredLinear(*vocabulary, spec.embedding_scale)
        self.positions = linear(width, spec.context_length, "float32") if spec.learned_positions else None
        self.project_in = linear(spec.embedding_width, width, outer_format) if projected else None
        self.project_out = linear(width, spec.embedding_width, outer_format) if projected else None

        # Each stack is one op call. Cross-attention comes before every so many layers, so a stack starts there too.
        interval, storage = spec.cross_attention_interval, (backend, weight_format, shard)
        self.stacks = paddle.nn.LayerList([FusedMultiTransformer(each, *storage) for each in stack.split(interval)])
        crossed = range(0, stack.layers, interval) if interval else ()
        self.cross = paddle.nn.LayerList([GatedCrossAttention(stack.cut(n, n + 1), *storage) for n in crossed])

    def forward(
        self,
        step: Step[Tensor],
        cache: Tensor,
        memory: Tensor | None = None,
        spans: Tensor | None = None,
        **extras: Tensor,
    ) -> Tensor:
        """With gated cross-attention, `memory` holds each such layer's keys and values. `extras` go to the stacks."""
        hidden = self.hidden_states(step, cache, memory, spans, **extras)
        if self.project_out is not None:
            hidden = self.project_out(hidden)
        logits = self.head(hidden)
        cap = self.spec.logit_soft_cap
        # Tracing turns a division into this product, so an export would differ from it in the last bit.
        return paddle.tanh(logits * (1 / cap)) * cap if cap else logits

    def hidden_states(
        self, step: Step[Tensor], cache: Tensor, memory: Tensor | None, spans: Tensor | None, **extras: Tensor
    ) -> Tensor:
        """The wanted rows after the last layer."""
        hidden = self.token_table().look_up(step.token_ids, step.embeds)
        if self.project_in is not None:
            hidden = self.project_in(hidden)
        if self.positions is not None:
            hidden = hidden + self.positions.look_up(step.positions)
        return self._run_layers(hidden, step, cache, memory, spans, **extras)

    def token_table(self) -> GatheredLinear:
        """The layer in which token ids are looked up: the head, if the two are tied."""
        return self.head if self.embedding is None else self.embedding

    def _run_layers(
        self,
        hidden: Tensor,
        step: Step[Tensor],
        cache: Tensor,
        memory: Tensor | None,
        spans: Tensor | None,
        **extras: Tensor,
    ) -> Tensor:
        count = len(self.stacks)
        # Only the last stack may drop rows. Not `arange`, which would wait for a GPU to learn the count.
        every_row = step
        if count > 1:
            every_row = step._replace(wanted_rows=paddle.ones_like(step.positions).cumsum(0, "int32") - 1)
        memories = None if memory is None else paddle.split(self._own_heads(memory), len(self.cross), axis=1)
        for index, stack in enumerate(self.stacks):
            if memories is not None:
                cross, layers_since = divmod(stack.spec.first_cache_layer, self.spec.cross_attention_interval)
                if layers_since == 0:
                    hidden = self.cross[cross](hidden, memories[cross], spans)
            hidden = stack(hidden, step if index == count - 1 else every_row, cache, **extras)
        return hidden

    def _own_heads(self, memory: Tensor) -> Tensor:
        """Every rank is given the images' features whole, as the engine keeps them."""
        rank, ranks = self._shard.rank, self._shard.size
        if ranks == 1:
            return memory
        runs, own_width = 2 * len(self.cross), self.stacks[0].spec.heads * self.stacks[0].spec.head_size
        own = memory.reshape([-1, runs, ranks * own_width])[:, :, rank * own_width : (rank + 1) * own_width]
        return own.reshape([-1, runs * own_width])

    def cache_spec(self) -> CacheSpec:
        return replace(self.stacks[0].cache_spec(), layers=self.spec.transformer.layers)

    def streamed_bytes(self) -> int:
        """What one step reads: all but the tables that are only looked up in."""
        tables = [table for table in (self.embedding, self.positions) if table is not None]
        return size_in_bytes(self) - sum(map(size_in_bytes, tables))
