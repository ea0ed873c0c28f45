"""What comes before pooling: packed tokens in, the wanted rows of the last hidden states out."""

import paddle
from paddle import Tensor

from paddle_infer.batch import Array, Step
from paddle_infer.card import CacheSpec
from paddle_infer.checkpoint.remap import Slot
from paddle_infer.layers.fused import size_in_bytes
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.norms import LayerNorm, norm_layer
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.causal_lm import CausalLM, at_least_8_bits
from paddle_infer.models.encoders.bert import EncoderSpec
from paddle_infer.ops.backend import Backend
from paddle_infer.quantization import QuantizedMatrix
from paddle_infer.specs import DecoderSpec, LinearSpec, WeightFormat


def _first_row_for_all(table: FusedLinear, step: Step[Tensor]) -> Tensor:
    """Copies of it, as Paddle's CPU op adds a broadcast row many times more slowly."""
    zeros = paddle.zeros_like(step.token_ids)
    return paddle.gather(table.look_up(zeros[:1]), zeros)


class _EncoderStack(FusedMultiTransformer):
    """In int8, the feed-forward's second matrix has a scale for each group, as a few of its weights dwarf the rest.

    With one scale for each output, all-mpnet-base-v2's cosine to float32 falls below 0.995 on short texts.
    """

    def store(self, name: str, layer: int, values: Array | QuantizedMatrix, slot: Slot) -> None:
        rounds_to_int8 = self.weights.weight_format == "int8" and name == "feed_forward.output.weight"
        if rounds_to_int8 and not isinstance(values, QuantizedMatrix):
            values = QuantizedMatrix.nearest(values)
        super().store(name, layer, values, slot)


class BidirectionalEncoder(paddle.nn.Layer):
    """Each text is whole in the step. The cache is one layer of scratch."""

    def __init__(self, spec: EncoderSpec, backend: Backend, weight_format: WeightFormat) -> None:
        super().__init__()
        self.spec, width = spec, spec.transformer.width

        def small_table(rows: int) -> FusedLinear | None:
            return FusedLinear(LinearSpec(width, rows), backend, "float32") if rows else None

        self.words = FusedLinear(LinearSpec(width, spec.vocab_size), backend, at_least_8_bits(weight_format))
        self.positions = FusedLinear(LinearSpec(width, spec.position_rows), backend, "float32")
        self.token_types, self.task_types = small_table(spec.token_types), small_table(spec.task_types)
        self.norm = LayerNorm(backend, width, spec.transformer.norm.epsilon)
        self.stack = _EncoderStack(spec.transformer, backend, weight_format)

    def forward(self, step: Step[Tensor], cache: Tensor, token_types: Tensor | None = None) -> Tensor:
        terms = [self.words.look_up(step.token_ids, step.embeds), self.positions.look_up(self._position_rows(step))]
        for table, ids in ((self.token_types, token_types), (self.task_types, None)):
            if table is not None:
                terms.append(_first_row_for_all(table, step) if ids is None else table.look_up(ids))
        return self.stack(self.norm(paddle.add_n(terms)), step, cache)

    def _position_rows(self, step: Step[Tensor]) -> Tensor:
        """RoBERTa's positions pass over the padding token, even where a text spells it out."""
        if self.spec.padding_id is None:
            return step.positions
        counts = (step.token_ids != self.spec.padding_id).astype("int32")
        so_far = counts.cumsum(0, "int32")
        text_starts = paddle.ones_like(counts).cumsum(0, "int32") - 1 - step.positions
        return (so_far - paddle.gather(so_far - counts, text_starts)) * counts + self.spec.padding_id

    def cache_spec(self) -> CacheSpec:
        return self.stack.cache_spec()

    def streamed_bytes(self) -> int:
        return size_in_bytes(self.stack)


class HeadlessDecoder(paddle.nn.Layer):
    """A causal model up to its last norm. It keeps the usual cache, so a text may come in slices."""

    def __init__(self, spec: DecoderSpec, backend: Backend, weight_format: WeightFormat) -> None:
        super().__init__()
        self.spec = spec
        self.decoder = CausalLM(spec, backend, weight_format, tied=True)  # Its head serves only as the embedding.
        self.norm = norm_layer(backend, spec.transformer.width, spec.transformer.norm)

    def forward(self, step: Step[Tensor], cache: Tensor) -> Tensor:
        return self.norm(self.decoder.hidden_states(step, cache, None, None))

    def cache_spec(self) -> CacheSpec:
        return self.decoder.cache_spec()

    def streamed_bytes(self) -> int:
        return self.decoder.streamed_bytes() - size_in_bytes(self.decoder.head)
