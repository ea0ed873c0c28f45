"""The decoder that every family's blueprint builds."""

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.config import DecoderSpec, LinearSpec, WeightFormat
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.layers.linear import FusedLinear
from paddle_infer.layers.transformer import FusedMultiTransformer
from paddle_infer.ops.backend import Backend


class CausalLM(paddle.nn.Layer):
    """One step: packed tokens and the cache in, logits of the wanted rows out."""

    def __init__(self, spec: DecoderSpec, backend: Backend, weight_format: WeightFormat, tied: bool) -> None:
        super().__init__()
        width, norm = spec.transformer.width, spec.transformer.norm

        # Four bits cost the most quality in the matrices at the two ends, so those keep eight.
        outer_format: WeightFormat = "int8" if weight_format == "int4" else weight_format

        def linear(inputs: int, outputs: int, matrix_format: WeightFormat = outer_format) -> FusedLinear:
            return FusedLinear(LinearSpec(inputs, outputs, norm=norm), backend, matrix_format)

        self.parts: dict[str, FusedLayer] = {
            "stack": FusedMultiTransformer(spec.transformer, backend, weight_format),
            "head": linear(spec.embedding_width, spec.vocab_size),
        }
        if not tied:
            self.parts["embedding"] = linear(spec.embedding_width, spec.vocab_size)
        if spec.learned_positions:
            self.parts["positions"] = linear(width, spec.context_length, "float32")
        if spec.embedding_width != width:
            self.parts["project_in"] = linear(spec.embedding_width, width)
            self.parts["project_out"] = linear(width, spec.embedding_width)
        for name, part in self.parts.items():
            self.add_sublayer(name, part)

    def forward(self, step: Step[Tensor], cache: Tensor) -> Tensor:
        parts = self.parts
        hidden = parts.get("embedding", parts["head"]).look_up(step.token_ids, step.embeds)
        if "project_in" in parts:
            hidden = parts["project_in"](hidden)
        if "positions" in parts:
            hidden = hidden + parts["positions"].look_up(step.positions)
        hidden = parts["stack"](hidden, step, cache)
        if "project_out" in parts:
            hidden = parts["project_out"](hidden)
        return parts["head"](hidden)

    def size_in_bytes(self, with_tables: bool = True) -> int:
        """Without the tables that are only looked up in, this is what one step reads."""
        tables = () if with_tables else ("embedding", "positions")
        return sum(part.weights.size_in_bytes() for name, part in self.parts.items() if name not in tables)
