"""BLIP-2's Q-Former: learned queries that attend to each other and, in some layers, to the image."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.layers.branches import CrossAttention, FeedForward, memory_projection
from paddle_infer.layers.constants import Constants
from paddle_infer.layers.norms import LayerNorm
from paddle_infer.layers.sharding import if_shared
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import Activation, CrossAttentionSpec, LinearSpec, Shard, WeightFormat


@dataclass(frozen=True)
class QFormerSpec:
    queries: int
    layers: int
    heads: CrossAttentionSpec
    intermediate: int
    activation: Activation
    epsilon: float
    image_width: int
    cross_attention_frequency: int

    @property
    def width(self) -> int:
        return self.heads.inner_width

    def branches(self) -> list[tuple[int, str]]:
        """In order: each branch's layer, and its kind as the checkpoint names it."""
        return [
            (layer, kind)
            for layer in range(self.layers)
            for kind in ("attention", "crossattention", "output_query")
            if kind != "crossattention" or layer % self.cross_attention_frequency == 0
        ]


class _Branch(paddle.nn.Layer):
    def __init__(
        self, spec: QFormerSpec, kind: str, backend: Backend, weight_format: WeightFormat, shard: Shard
    ) -> None:
        super().__init__()
        self.kind = kind
        self.norm = LayerNorm(backend, spec.width, spec.epsilon)
        if kind == "output_query":
            self.body = FeedForward(
                LinearSpec(spec.width, spec.intermediate, spec.activation), backend, weight_format, shard
            )
        else:
            source_width = spec.image_width if kind == "crossattention" else spec.width
            self.memory = memory_projection(spec.heads, source_width, backend, weight_format, shard)
            self.body = CrossAttention(spec.heads, spec.width, backend, weight_format, shard)

    def forward(self, hidden: Tensor, image: Tensor) -> Tensor:
        if self.kind == "output_query":
            return self.norm(hidden + self.body(hidden))
        return self.norm(hidden + self.body(hidden, self.memory(image if self.kind == "crossattention" else hidden)))


class QFormer(paddle.nn.Layer):
    def __init__(self, spec: QFormerSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        super().__init__()
        self.constants = Constants(backend, {"queries": (spec.queries, spec.width)})
        self.norm = LayerNorm(backend, spec.width, spec.epsilon)
        shard = if_shared(shard, spec.heads.heads, spec.intermediate)
        self.branches = paddle.nn.LayerList(
            [_Branch(spec, kind, backend, weight_format, shard) for _, kind in spec.branches()]
        )

    def forward(self, image: Tensor) -> Tensor:
        hidden = self.norm(self.constants.queries)
        for branch in self.branches:
            hidden = branch(hidden, image)
        return hidden


def qformer_rules(spec: QFormerSpec) -> list[Rule]:
    rules = [
        Rule("resampler.constants.queries", ("query_tokens",), stored_shape=(1, spec.queries, spec.width)),
        *module("resampler.norm", "qformer.layernorm"),
    ]
    for index, (layer, kind) in enumerate(spec.branches()):
        target, source = f"resampler.branches.{index}.", f"qformer.encoder.layer.{layer}."
        if kind == "output_query":
            rules += module(target + "body.input.matrix", source + "intermediate_query.dense")
            output = source + kind
        else:
            heads, output = f"{source}{kind}.attention.", f"{source}{kind}.output"
            rules += module(target + "body.query.matrix", heads + "query")
            rules += module(target + "memory.matrix", heads + "key", heads + "value", parts=(spec.width,) * 2)
        rules += module(target + "body.output.matrix", f"{output}.dense")
        rules += module(target + "norm", f"{output}.LayerNorm")
    return rules
