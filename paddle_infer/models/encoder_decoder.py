"""A decoder with an encoder, whose output it reads from blocks of the cache."""

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.layers.fused import size_in_bytes
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.models.causal_lm import CausalLM
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import DecoderSpec, LinearSpec, TransformerSpec, WeightFormat


class EncoderDecoder(CausalLM):
    """`encode` runs once for a prompt, and `forward` is the decoder's step. The two share the embedding."""

    def __init__(
        self, spec: DecoderSpec, encoder: TransformerSpec, backend: Backend, weight_format: WeightFormat, tied: bool
    ) -> None:
        """The encoder has the decoder's heads, so that the decoder's blocks can be its scratch space."""
        super().__init__(spec, backend, weight_format, tied)
        decoder = spec.transformer
        self.encoder = FusedMultiTransformer(encoder, backend, weight_format)
        # The keys and values for each layer of the decoder. The encoder's last norm is fused into each.
        projection = LinearSpec(encoder.width, 2 * decoder.kv_heads * decoder.head_size, norm=encoder.norm)
        self.memories = paddle.nn.LayerList(
            [FusedLinear(projection, backend, weight_format) for _ in range(decoder.layers)]
        )

    def encode(self, step: Step[Tensor], cache: Tensor) -> Tensor:
        """Fills the step's blocks with what the decoder attends to, and returns the cache. All rows must be wanted."""
        encoded = self.encoder(self.token_table().look_up(step.token_ids, step.embeds), step, cache)
        [decoder] = self.stacks
        for layer, projection in enumerate(self.memories):
            cache = decoder.write_cache(layer, projection(encoded), step, cache)
        return cache

    def streamed_bytes(self) -> int:
        return super().streamed_bytes() - size_in_bytes(self.encoder) - size_in_bytes(self.memories)
