"""Binds the native ops to their weights. They run where their tensors are, which here is the CPU."""

from collections.abc import Sequence

import numpy as np
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Array, Step
from paddle_infer.card import CacheSpec
from paddle_infer.ops.backend import CrossAttentionOp, EmbedOp, LinearOp, TransformerOp, Weights
from paddle_infer.ops.host import CPU, as_tensor
from paddle_infer.ops.library import load_library
from paddle_infer.ops.native.stack import split_stack_op, stack_op
from paddle_infer.ops.native.weights import PackedWeights, as_options, bind, run_op
from paddle_infer.query import Draw
from paddle_infer.specs import AllReduce, CrossAttentionSpec, LinearSpec, TransformerSpec, WeightFormat

_HEAD_ALIGNMENT = 16  # As in custom_ops/core/layout.h.


class CpuBackend:
    name = "cpu"
    place = CPU
    reads_on_device = False

    def __init__(self) -> None:
        self._library = load_library()
        self.instruction_set: str | None = self._library.paddle_infer_instruction_set().decode()

    def use_threads(self, threads: int) -> None:
        self._library.paddle_infer_set_threads(threads)

    def new_weights(self, weight_format: WeightFormat, layers: int = 1) -> Weights:
        return PackedWeights(weight_format, layers)

    def cache_spec(self, spec: TransformerSpec, dtype: str) -> CacheSpec:
        padded_size = spec.head_size + -spec.head_size % _HEAD_ALIGNMENT
        return CacheSpec(spec.cache_layers, (spec.kv_heads, 2, BLOCK_TOKENS * padded_size), dtype)

    def embed(self, spec: LinearSpec, weights: Weights) -> EmbedOp:
        names = ("matrix.weight", "matrix.input_order", "row_factors")  # The op refuses an order.
        bound = bind(weights, names, outputs=spec.outputs, inputs=spec.inputs)
        return lambda ids, overrides: run_op("paddle_infer_embed", ids, overrides, *bound)[0]

    def linear(self, spec: LinearSpec, weights: Weights) -> LinearOp:
        bound = bind(
            weights,
            ("matrix.", "norm."),
            outputs=spec.outputs,
            inputs=spec.inputs,
            gated=spec.gated,
            activation=spec.activation,
            norm=spec.norm.kind,
            epsilon=spec.norm.epsilon,
        )
        return lambda hidden: run_op("paddle_infer_linear", hidden, *bound)[0]

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        assert isinstance(weights, PackedWeights)
        kind, scales = spec.kind, [spec.attention_scale(layer) for layer in range(spec.layers)]
        weights.add_tensor("attention_scales", np.array(scales, np.float32))
        weights.add_tensor("windows", np.array([layer.window for layer in spec.layer_specs], np.int32))
        if kind.rotary:
            for name, frequencies in kind.rotary.tables().items():
                weights.add_tensor(name, np.array(frequencies, np.float32))
        # Left out where they do not apply, so that such an export still runs on earlier releases.
        optional = {
            "position_bias_reach": spec.position_bias_reach,
            "cross_attention": spec.cross_attention,
            "coarse_attention": spec.coarse_attention,
        }
        bound = bind(
            weights,
            ("",),  # Every tensor.
            layers=spec.layers,
            width=spec.width,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            intermediate=kind.intermediate,
            activation=kind.activation,
            gated=kind.gated,
            norm=spec.norm.kind,
            epsilon=spec.norm.epsilon,
            parallel_residual=kind.parallel_residual,
            rotary_scale=kind.rotary.scale if kind.rotary else 1,
            soft_cap=kind.soft_cap,
            first_cache_layer=spec.first_cache_layer,
            discards_cache=not spec.keeps_cache,
            **{name: value for name, value in optional.items() if value},
        )
        return split_stack_op(spec, weights, all_reduce, *bound) if all_reduce else stack_op(*bound)

    def write_cache(
        self,
        spec: TransformerSpec,
        weight_format: WeightFormat,
        layer: int,
        keys_and_values: Tensor,
        step: Step[Tensor],
        cache: Tensor,
    ) -> Tensor:
        sizes = {"kv_heads": spec.kv_heads, "head_size": spec.head_size, "cache_layer": spec.cache_layer(layer)}
        layout = (step.offsets, step.past_lengths, step.block_tables)
        options = as_options(format=weight_format, **sizes)
        return run_op("paddle_infer_write_cache", keys_and_values, *layout, cache, options)[0]

    def cross_attention(self, spec: CrossAttentionSpec, weights: Weights) -> CrossAttentionOp:
        assert isinstance(weights, PackedWeights)
        weights.add_tensor("scale", np.array([spec.head_size**-0.5], np.float32))
        norm = spec.norm
        bound = bind(weights, heads=spec.heads, head_size=spec.head_size, norm=norm.kind, epsilon=norm.epsilon)
        return lambda *inputs: run_op("paddle_infer_cross_attention", *inputs, *bound)[0]

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        tokens = self.draw(as_tensor(logits), as_tensor(np.array(draws, np.float64)))
        drawn: list[int] = tokens.numpy().tolist()
        return drawn

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        return run_op("paddle_infer_sample", logits, draws)[0]
