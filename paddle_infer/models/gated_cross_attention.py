"""The layer through which a decoder looks at images that are not among its tokens."""

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.layers.branches import CrossAttention, FeedForward
from paddle_infer.layers.constants import Constants
from paddle_infer.ops.backend import Backend
from paddle_infer.specs import CrossAttentionSpec, LinearSpec, Shard, TransformerSpec, WeightFormat


class GatedCrossAttention(paddle.nn.Layer):
    """A token that sees no image gets nothing from the attention, but still passes the feed-forward."""

    def __init__(self, spec: TransformerSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        """It takes its sizes from `spec`, the layer that follows it."""
        super().__init__()
        heads = CrossAttentionSpec(spec.heads, spec.head_size, spec.norm)
        expansion = LinearSpec(spec.width, spec.kind.intermediate, spec.kind.activation, spec.kind.gated, spec.norm)
        self.attention = CrossAttention(heads, spec.width, backend, weight_format, shard)
        self.feed_forward = FeedForward(expansion, backend, weight_format, shard)
        self.gates = Constants(backend, {"attention": (spec.width,), "feed_forward": (spec.width,)})

    def forward(self, hidden: Tensor, memory: Tensor, spans: Tensor) -> Tensor:
        hidden = hidden + self.gates.attention * self.attention(hidden, memory, spans)
        return hidden + self.gates.feed_forward * self.feed_forward(hidden)


def gated_cross_attention_rules(target: str, source: str, gate_shape: tuple[int, ...], qk_norm: bool) -> list[Rule]:
    modules = {
        "attention.query.norm": ["input_layernorm"],
        "attention.query.matrix": ["cross_attn.q_proj"],
        "attention.output.matrix": ["cross_attn.o_proj"],
        "feed_forward.input.norm": ["post_attention_layernorm"],
        "feed_forward.input.matrix": ["mlp.gate_proj", "mlp.up_proj"],
        "feed_forward.output.matrix": ["mlp.down_proj"],
    }
    if qk_norm:
        modules["attention.heads.query_norm"] = ["cross_attn.q_layer_norm"]
        modules["attention.heads.key_norm"] = ["cross_attn.k_layer_norm"]
    rules = [
        Rule(f"{target}.gates.{gate}", (f"{source}.{key}",), stored_shape=gate_shape, transform=np.tanh)
        for gate, key in (("attention", "alpha_cross_attn"), ("feed_forward", "alpha_dense"))
    ]
    for name, keys in modules.items():
        rules += module(f"{target}.{name}", *(f"{source}.{key}" for key in keys), bias=False)
    return rules
