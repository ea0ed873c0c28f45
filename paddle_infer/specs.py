"""Frozen descriptions of a model. A family turns its config.json into these; nothing else knows families."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, get_args

from paddle_infer.validation import check_choice

WeightFormat = Literal["float32", "float16", "bfloat16", "int8", "int4", "uint4"]
Activation = Literal["none", "relu", "gelu", "gelu_tanh", "quick_gelu", "silu"]
# Takes a float32 tensor that is never empty, which it may overwrite, and returns its sum over the ranks.
AllReduce = Callable[[Any], Any]

WEIGHT_FORMATS: tuple[WeightFormat, ...] = get_args(WeightFormat)
BACKENDS = ("auto", "cpu", "cuda", "portable")


def checked_format(weights: str) -> WeightFormat | None:
    """None for "auto", which depends on the checkpoint and the backend."""
    if isinstance(weights, str):
        weights = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}.get(weights, weights)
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
class LongRotary:
    """The frequencies that every position takes in a sequence of more than `switch` tokens."""

    switch: int
    frequencies: tuple[float, ...]


@dataclass(frozen=True)
class RotarySpec:
    """Half-split rotary embedding over the first `2 * len(frequencies)` elements of each head."""

    frequencies: tuple[float, ...]
    scale: float = 1.0
    long: LongRotary | None = None
    # If set, a token has several positions, such as a row and a column, and each frequency takes that of its axis.
    axes: tuple[int, ...] = ()

    def tables(self) -> dict[str, tuple[float, ...]]:
        """By their names among a stack's weights."""
        long = {"long_rotary_frequencies": self.long.frequencies} if self.long else {}
        axes = {"rotary_axes": self.axes} if self.axes else {}
        return {"rotary_frequencies": self.frequencies, **long, **axes}


@dataclass(frozen=True)
class LinearSpec:
    """activation(norm(x) @ matrix.T + bias). If gated, the matrix has `outputs` more rows, which multiply it."""

    inputs: int
    outputs: int
    activation: Activation = "none"
    gated: bool = False
    norm: NormSpec = NormSpec()


@dataclass(frozen=True)
class LayerSpec:
    """One layer: an attention branch and a feed-forward branch.

    A branch computes `post_norm(x + branch_norm(output(inner(input(norm(x))))))`. A norm or a bias is
    there if the checkpoint's key table gives it weights, so pre-norm, post-norm and sandwiched layers
    need no setting here.
    """

    intermediate: int
    activation: Activation
    gated: bool = False
    parallel_residual: bool = False  # Both branches read the attention branch's normalised input.
    rotary: RotarySpec | None = None
    soft_cap: float = 0.0  # Of attention scores; 0 for none.
    attention_scale: float | None = None  # By default head_size ** -0.5.
    window: int = 0  # The sliding window; 0 for none.

    @property
    def kind(self) -> "LayerSpec":
        """The settings that an op call takes once for all its layers. Neighbours of one kind share a call."""
        return replace(self, attention_scale=None, window=0)


@dataclass(frozen=True)
class TransformerSpec:
    """A stack of layers, and the settings that all of them have in common."""

    layer_specs: tuple[LayerSpec, ...]
    width: int
    heads: int
    kv_heads: int
    head_size: int
    norm: NormSpec = NormSpec()
    first_cache_layer: int = 0  # Several stacks can share one cache.
    keeps_cache: bool = True  # If not, as in a tower, all layers use one layer of the cache in turn.
    # If set, each layer has a `position_bias` [heads, 2 * reach + 1], which is added to the scaled scores of
    # self-attention. Its column is reach + key index - query index, clamped to the table.
    position_bias_reach: int = 0
    # Each layer has a third branch, between the two, which attends to an encoder's keys and values in the cache.
    cross_attention: bool = False
    # Attention within a long bidirectional sequence may round as coarsely as the weights do. It keeps no cache.
    coarse_attention: bool = False

    @property
    def layers(self) -> int:
        return len(self.layer_specs)

    @cached_property
    def kind(self) -> LayerSpec:
        """The kind of every layer, in a stack that one op call can run."""
        kind, *others = {layer.kind for layer in self.layer_specs}
        if others:
            raise ValueError("The stack has layers of several kinds. Use each stack that its split() gives.")
        return kind

    @property
    def rotary_switch(self) -> int | None:
        """The most tokens that take the short rotary table, if there is a long one. Then every layer has both."""
        rotary = self.layer_specs[0].rotary
        return rotary.long.switch if rotary and rotary.long else None

    @property
    def branches(self) -> tuple[str, ...]:
        """Of each layer, in order."""
        return ("attention", *["cross_attention"] * self.cross_attention, "feed_forward")

    @property
    def cache_layers(self) -> int:
        return self.layers if self.keeps_cache else 1

    def cache_layer(self, layer: int) -> int:
        return self.first_cache_layer + layer % self.cache_layers

    def attention_scale(self, layer: int) -> float:
        scale = self.layer_specs[layer].attention_scale
        return float(self.head_size**-0.5) if scale is None else scale

    def with_layers(self, **changes: Any) -> "TransformerSpec":
        """Makes the same changes to every layer's spec."""
        return replace(self, layer_specs=tuple(replace(layer, **changes) for layer in self.layer_specs))

    def cut(self, start: int, stop: int) -> "TransformerSpec":
        """These layers as a stack of their own, on the same layers of the cache."""
        return replace(self, layer_specs=self.layer_specs[start:stop], first_cache_layer=self.cache_layer(start))

    def split(self, interval: int = 0) -> list["TransformerSpec"]:
        """The fewest stacks whose layers are of one kind. With `interval`, one also starts at each multiple of it."""
        groups = groupby(
            range(self.layers), lambda index: (self.layer_specs[index].kind, interval and index // interval)
        )
        starts = [next(indices) for _, indices in groups]
        return [self.cut(start, stop) for start, stop in zip(starts, [*starts[1:], self.layers], strict=True)]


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
    rotary_axes: int | None = None  # The positions that a token has, if the layers' rotary has `axes`.
