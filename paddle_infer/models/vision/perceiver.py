"""Idefics' perceiver resampler."""

from collections.abc import Mapping
from dataclasses import dataclass

import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from paddle_infer.checkpoint.remap import Rule, module
from paddle_infer.checkpoint.tensors import ArrayTensors
from paddle_infer.errors import RequestError
from paddle_infer.layers.branches import CrossAttention, FeedForward, memory_projection
from paddle_infer.layers.constants import Constants
from paddle_infer.layers.fused import fused_layers
from paddle_infer.layers.loading import load_layers
from paddle_infer.layers.norms import LayerNorm
from paddle_infer.layers.sharding import if_shared
from paddle_infer.ops.backend import Backend, computing_on
from paddle_infer.ops.host import CPU
from paddle_infer.ops.selection import select_backend
from paddle_infer.ops.transfers import moved_to
from paddle_infer.specs import WEIGHT_FORMATS, WHOLE, CrossAttentionSpec, LinearSpec, Shard, WeightFormat
from paddle_infer.validation import check_choice, check_flag, check_integer

_EPSILON = 1e-5


@dataclass(frozen=True)
class PerceiverSpec:
    width: int
    depth: int
    heads: CrossAttentionSpec
    latents: int
    qk_norm: bool


class _Block(paddle.nn.Layer):
    def __init__(self, spec: PerceiverSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        super().__init__()
        self.context_norm = LayerNorm(backend, spec.width, _EPSILON)
        self.latents_norm = LayerNorm(backend, spec.width, _EPSILON)
        self.memory = memory_projection(spec.heads, spec.width, backend, weight_format, shard)
        self.attention = CrossAttention(spec.heads, spec.width, backend, weight_format, shard)
        self.feed_forward = FeedForward(LinearSpec(spec.width, 4 * spec.width, "relu"), backend, weight_format, shard)

    def forward(self, latents: Tensor, context: Tensor) -> Tensor:
        normed = self.latents_norm(latents)
        latents = latents + self.attention(normed, self.memory(paddle.concat([self.context_norm(context), normed])))
        return latents + self.feed_forward(latents)


class Perceiver(paddle.nn.Layer):
    """Learned latents query the context and themselves: any number of tokens in, a fixed number out."""

    def __init__(self, spec: PerceiverSpec, backend: Backend, weight_format: WeightFormat, shard: Shard) -> None:
        super().__init__()
        self.constants = Constants(backend, {"latents": (spec.latents, spec.width)})
        shard = if_shared(shard, spec.heads.heads, 4 * spec.width)
        self.blocks = paddle.nn.LayerList([_Block(spec, backend, weight_format, shard) for _ in range(spec.depth)])
        self.norm = LayerNorm(backend, spec.width, _EPSILON)

    def forward(self, context: Tensor) -> Tensor:
        latents = self.constants.latents
        for block in self.blocks:
            latents = block(latents, context)
        return self.norm(latents)


def perceiver_rules(spec: PerceiverSpec, target: str, source: str) -> list[Rule]:
    """Both prefixes are empty or end in a dot."""
    rules = [
        Rule(f"{target}constants.latents", (f"{source}latents",), stored_shape=(spec.latents, spec.width)),
        *module(f"{target}norm", f"{source}layer_norm"),
    ]
    halves = (spec.heads.inner_width,) * 2
    for index in range(spec.depth):
        block, attention, mlp = f"{target}blocks.{index}.", f"{source}blocks.{index}.0.", f"{source}blocks.{index}.1."
        rules += [
            *module(block + "context_norm", attention + "context_layer_norm"),
            *module(block + "latents_norm", attention + "latents_layer_norm"),
            *module(block + "memory.matrix", attention + "k_proj", attention + "v_proj", bias=False, parts=halves),
            *module(block + "attention.query.matrix", attention + "q_proj", bias=False),
            *module(block + "attention.output.matrix", attention + "output_proj", bias=False),
            *module(block + "feed_forward.input.norm", mlp + "ln"),
            *module(block + "feed_forward.input.matrix", mlp + "fc", bias=False),
            *module(block + "feed_forward.output.matrix", mlp + "c_proj", bias=False),
        ]
        if spec.qk_norm:
            rules += module(block + "attention.heads.query_norm", attention + "q_layer_norm")
            rules += module(block + "attention.heads.key_norm", attention + "k_layer_norm")
    return rules


class PerceiverResampler(paddle.nn.Layer):
    """The resampler by itself, for inference. Give it weights with `set_state_dict` before calling it."""

    def __init__(
        self,
        width: int,
        depth: int,
        heads: int,
        head_size: int,
        latents: int,
        qk_norm: bool = False,
        weights: WeightFormat = "float32",
        backend: str = "auto",
        *,
        device: str = "auto",
    ) -> None:
        super().__init__()
        sizes = {"width": width, "depth": depth, "heads": heads, "head_size": head_size, "latents": latents}
        for name, size in sizes.items():
            check_integer(name, size, 1)
        check_flag("qk_norm", qk_norm)
        check_choice("weights", weights, WEIGHT_FORMATS)
        self._spec = PerceiverSpec(width, depth, CrossAttentionSpec(heads, head_size), latents, qk_norm)
        self._backend, self._weight_format = select_backend(backend, device), weights
        self.perceiver: Perceiver | None = None

    def set_state_dict(self, state_dict: Mapping[str, ArrayLike]) -> None:
        """Takes the keys and [outputs, inputs] matrices of Transformers' IdeficsPerceiverResampler."""
        tensors = ArrayTensors(state_dict)
        perceiver = Perceiver(self._spec, self._backend, self._weight_format, WHOLE)
        load_layers(fused_layers(perceiver), tensors, perceiver_rules(self._spec, "", ""), ignored="")
        self.perceiver = perceiver

    def forward(self, context: Tensor) -> Tensor:
        """[tokens, width] to [latents, width], or a batch of them."""
        if self.perceiver is None:
            raise RequestError("The resampler has no weights yet. Call set_state_dict first.")
        if not isinstance(context, Tensor):
            context = paddle.to_tensor(context, "float32", CPU)
        width = self._spec.width
        if context.ndim not in (2, 3) or context.shape[-1] != width or 0 in context.shape:
            raise RequestError(f"context must be [tokens, {width}] or [batch, tokens, {width}], not {context.shape}.")
        with computing_on(self._backend):
            context = moved_to(context, self._backend.place).astype("float32")
            if context.ndim == 2:
                return self.perceiver(context)
            return paddle.stack([self.perceiver(each) for each in context.unbind()])
