"""The op set on the native CPU ops."""

import operator
from collections.abc import Callable, Sequence

import numpy as np
import paddle
from paddle import Tensor

from paddle_infer.batch import BLOCK_TOKENS, Array, Draw, Step
from paddle_infer.config import AllReduce, CacheSpec, CrossAttentionSpec, LinearSpec, TransformerSpec, WeightFormat
from paddle_infer.ops.backend import (
    CrossAttentionOp,
    EmbedOp,
    LinearOp,
    TransformerOp,
    UnfitWeightsError,
    Weights,
    sums_branches_together,
)
from paddle_infer.ops.host import CPU, as_tensor, lazy_zeros
from paddle_infer.ops.library import load_library

# These mirror custom_ops/cpu/layout.h; the ops refuse any other shape.
_TILE = 32
_TILE_BYTES = {"float32": 4096, "float16": 2048, "bfloat16": 2048, "int8": 1024, "int4": 576}
_INT8_SCALE_BYTES = 128
_HEAD_ALIGNMENT = 16

_run_op = paddle._C_ops._run_custom_op


def _options(**values: object) -> str:
    return " ".join(f"{key}={int(value) if isinstance(value, bool) else value}" for key, value in values.items())


class PackedWeights(Weights):
    """One tensor for each name, stacked over the layers: an op call costs time for each tensor passed."""

    def __init__(self, weight_format: WeightFormat, layers: int) -> None:
        super().__init__(weight_format, layers)
        self._arrays: dict[str, Array] = {}
        self.tensors: dict[str, Tensor] = {}
        self.storage_options: dict[str, object] = {"format": weight_format}

    def store_matrix(
        self, name: str, layer: int, values: Array, gated: bool = False, input_scales: Array | None = None
    ) -> None:
        halves = 2 if gated else 1
        outputs, inputs = values.shape[0] // halves, values.shape[1]
        scale_bytes = _INT8_SCALE_BYTES if self.weight_format == "int8" else 0
        shape = (halves * -(-outputs // _TILE), -(-inputs // _TILE) * _TILE_BYTES[self.weight_format] + scale_bytes)
        packed = as_tensor(self._stacked(name, shape, np.dtype(np.uint8))[layer : layer + 1])
        values = np.ascontiguousarray(values)
        # Paddle reads uint16 as bfloat16.
        source = as_tensor(values.view(np.uint16) if values.dtype.name == "bfloat16" else values)
        options = _options(format=self.weight_format, outputs=outputs, inputs=inputs, gated=gated)
        scales = None if input_scales is None else as_tensor(input_scales)
        if not _run_op("paddle_infer_pack", source, scales, packed, options)[0].item():
            raise UnfitWeightsError

    def store_vector(self, name: str, layer: int, values: Array) -> None:
        self._stacked(name, values.shape, values.dtype)[layer] = values

    def _stacked(self, name: str, shape: tuple[int, ...], dtype: np.dtype) -> Array:
        if name not in self._arrays:
            self._arrays[name] = lazy_zeros((self.layers, *shape), dtype)
            self.add_tensor(name, self._arrays[name])
        return self._arrays[name]

    def add_tensor(self, name: str, values: Array) -> None:
        self.hold(name, as_tensor(values))

    def hold(self, name: str, tensor: Tensor) -> None:
        self.tensors[name] = tensor
        self.register_buffer(name.replace(".", "_"), tensor)


def _bind(weights: Weights, prefixes: tuple[str, ...] = ("",), **options: object) -> tuple[list[Tensor], str]:
    """The last two arguments of every op, with the tensors whose names have these prefixes."""
    assert isinstance(weights, PackedWeights)
    names = [name for name in weights.tensors if name.startswith(prefixes)]
    text = _options(**weights.storage_options, **options, tensors=",".join(names))
    return [weights.tensors[name] for name in names], text


def _stack_op(tensors: list[Tensor], options: str) -> TransformerOp:
    def run(hidden: Tensor, step: Step[Tensor], cache: Tensor) -> Tensor:
        layout = (step.positions, step.offsets, step.past_lengths, step.prefix_lengths, step.block_tables)
        return _run_op("paddle_infer_transformer", hidden, *layout, step.wanted_rows, cache, tensors, options)[0]

    return run


def _adding_op(spec: TransformerSpec, weights: PackedWeights, branch: str, layer: int) -> Callable[..., Tensor]:
    """(hidden, the branch's summed output) -> the residual stream after the branch."""
    names = [name for name in weights.tensors if name.startswith((f"{branch}.branch_norm.", f"{branch}.post_norm."))]
    if not names:
        return operator.add
    tensors, own_names = [weights.tensors[name] for name in names], ",".join(name.partition(".")[2] for name in names)
    sizes = {"layers": spec.layers, "layer": layer, "width": spec.width}
    options = _options(**sizes, norm=spec.norm.kind, epsilon=spec.norm.epsilon, tensors=own_names)
    return lambda hidden, sums: _run_op("paddle_infer_add_branch", hidden, sums, tensors, options)[0]


def _split_stack_op(
    spec: TransformerSpec, weights: PackedWeights, all_reduce: AllReduce, tensors: list[Tensor], options: str
) -> TransformerOp:
    """The stack of one rank: a call for each partial sum."""
    together = sums_branches_together(spec, weights.tensors.__contains__)
    # What to run, and the branch whose norms follow it.
    parts = {"both": "feed_forward"} if together else {"attention": "attention", "feed_forward": "feed_forward"}
    layers = [
        [
            (_stack_op(tensors, f"{options} branches={part} layer={layer}"), _adding_op(spec, weights, branch, layer))
            for part, branch in parts.items()
        ]
        for layer in range(spec.layers)
    ]

    def run(hidden: Tensor, step: Step[Tensor], cache: Tensor) -> Tensor:
        for (attend, add_attention), *others in layers:
            sums = all_reduce(attend(hidden, step, cache))
            before = paddle.gather(hidden, step.wanted_rows) if attend is layers[-1][0][0] else hidden
            hidden = add_attention(before, sums)
            for feed_forward, add in others:
                sums = all_reduce(feed_forward(before if spec.parallel_residual else hidden, step, cache))
                hidden = add(hidden, sums)
        return hidden

    return run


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
        bound = _bind(weights, ("matrix.weight", "row_factors"), outputs=spec.outputs, inputs=spec.inputs)
        return lambda ids, overrides: _run_op("paddle_infer_embed", ids, overrides, *bound)[0]

    def linear(self, spec: LinearSpec, weights: Weights) -> LinearOp:
        bound = _bind(
            weights,
            ("matrix.", "norm."),
            outputs=spec.outputs,
            inputs=spec.inputs,
            gated=spec.gated,
            activation=spec.activation,
            norm=spec.norm.kind,
            epsilon=spec.norm.epsilon,
        )
        return lambda hidden: _run_op("paddle_infer_linear", hidden, *bound)[0]

    def transformer(
        self, spec: TransformerSpec, weights: Weights, all_reduce: AllReduce | None = None
    ) -> TransformerOp:
        assert isinstance(weights, PackedWeights)
        layers = range(spec.layers)
        weights.add_tensor("attention_scales", np.array([spec.attention_scale(n) for n in layers], np.float32))
        weights.add_tensor("windows", np.array([spec.window(n) for n in layers], np.int32))
        if spec.rotary:
            weights.add_tensor("rotary_frequencies", np.array(spec.rotary.frequencies, np.float32))
        bound = _bind(
            weights,
            layers=spec.layers,
            width=spec.width,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            intermediate=spec.intermediate,
            activation=spec.activation,
            gated=spec.gated,
            norm=spec.norm.kind,
            epsilon=spec.norm.epsilon,
            parallel_residual=spec.parallel_residual,
            rotary_scale=spec.rotary.scale if spec.rotary else 1,
            soft_cap=spec.soft_cap,
            first_cache_layer=spec.first_cache_layer,
            discards_cache=not spec.keeps_cache,
        )
        return _split_stack_op(spec, weights, all_reduce, *bound) if all_reduce else _stack_op(*bound)

    def cross_attention(self, spec: CrossAttentionSpec, weights: Weights) -> CrossAttentionOp:
        assert isinstance(weights, PackedWeights)
        weights.add_tensor("scale", np.array([spec.head_size**-0.5], np.float32))
        norm = spec.norm
        bound = _bind(weights, heads=spec.heads, head_size=spec.head_size, norm=norm.kind, epsilon=norm.epsilon)
        return lambda *inputs: _run_op("paddle_infer_cross_attention", *inputs, *bound)[0]

    def sample(self, logits: Array, draws: Sequence[Draw]) -> list[int]:
        tokens = self.draw(as_tensor(logits), as_tensor(np.array(draws, np.float64)))
        drawn: list[int] = tokens.numpy().tolist()
        return drawn

    def draw(self, logits: Tensor, draws: Tensor) -> Tensor:
        return _run_op("paddle_infer_sample", logits, draws)[0]
