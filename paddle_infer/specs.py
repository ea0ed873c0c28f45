"""Frozen descriptions of a model. A family turns its config.json into these; nothing else knows families."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from paddle_infer.validation import check_choice

WeightFormat = Literal["float32", "float16", "bfloat16", "int8", "int4"]
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"]
# Takes a float32 tensor that is never empty, which it may overwrite, and returns its sum over the ranks.
AllReduce = Callable[[Any], Any]

WEIGHT_FORMATS: tuple[WeightFormat, ...] = get_args(WeightFormat)
BACKENDS = ("auto", "cpu", "cuda", "portable")


def checked_format(weights: str) -> WeightFormat | None:
    """None for "auto": as they are stored."""
    check_choice("weights", weights, ("auto", *WEIGHT_FORMATS))
    return next((name for name in WEIGHT_FORMATS if name == weights), None)


@dataclass(frozen=True)
class Shard:
    """One of `size` ranks that share a model. They must all make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    all_reduce: AllReduce = field(default=lambda tensor: tensor, compare=False, repr=False)


WHOLE = Shard()


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["layer", "rms"] = "layer"
    epsilon: float = 1e-5


@dataclass(frozen=True)
class RotarySpec:
    """Half-split rotary embedding over the first `2 * len(frequencies)` elements of each head."""

    frequencies: tuple[float, ...]
    scale: float = 1.0


@dataclass(frozen=True)
class LinearSpec:
    """activation(norm(x) @ matrix.T + bias). If gated, the matrix has `outputs` more rows, which multiply it."""

    inputs: int
    outputs: int
    activation: Activation = "none"
    gated: bool = False
    norm: NormSpec = NormSpec()


@dataclass(frozen=True)
class TransformerSpec:
    """A stack of like layers, each an attention branch and a feed-forward branch.

    A branch computes `post_norm(x + branch_norm(output(inner(input(norm(x))))))`. A norm or a bias is
    there if the checkpoint's key table gives it weights, so pre-norm, post-norm and sandwiched layers
    need no setting here.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    intermediate: int
    activation: Activation
    gated: bool = False
    norm: NormSpec = NormSpec()
    parallel_residual: bool = False  # Both branches read the attention branch's normalised input.
    rotary: RotarySpec | None = None
    soft_cap: float = 0.0  # Of attention scores; 0 for none.
    attention_scales: tuple[float, ...] | None = None  # For each layer; by default head_size ** -0.5.
    windows: tuple[int, ...] | None = None  # For each layer, the sliding window or 0.
    first_cache_layer: int = 0  # Several stacks can share one cache.
    keeps_cache: bool = True  # If not, as in a tower, all layers use one layer of the cache in turn.

    @property
    def cache_layers(self) -> int:
        return self.layers if self.keeps_cache else 1

    def cache_layer(self, layer: int) -> int:
        return self.first_cache_layer + layer % self.cache_layers

    def attention_scale(self, layer: int) -> float:
        return self.attention_scales[layer] if self.attention_scales else float(self.head_size**-0.5)

    def window(self, layer: int) -> int:
        return self.windows[layer] if self.windows else 0


@dataclass(frozen=True)
class CrossAttentionSpec:
    heads: int
    head_size: int
    norm: NormSpec = NormSpec()  # Of the input, the queries and the keys, where they have weights for one.

    @property
    def inner_width(self) -> int:
        return self.heads * self.head_size


@dataclass(frozen=True)
class DecoderSpec:
    """A causal language model: embeddings, a stack and a head."""

    transformer: TransformerSpec
    vocab_size: int
    context_length: int
    embedding_width: int  # If it is not the stack's width, projections lead in and out.
    learned_positions: bool = False
    embedding_scale: float = 1.0  # Of looked-up tokens, not of embeddings that are given.
    logit_soft_cap: float = 0.0
    cross_attention_interval: int = 0  # If set, gated cross-attention comes before every so many layers.
