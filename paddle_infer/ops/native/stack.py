"""Calls a stack of layers: whole, or for one of several ranks, a branch at a time."""

import operator
from collections.abc import Callable

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.ops.backend import TransformerOp, sums_branches_together
from paddle_infer.ops.native.weights import PackedWeights, as_options, run_op
from paddle_infer.specs import AllReduce, TransformerSpec


def stack_op(tensors: list[Tensor], options: str) -> TransformerOp:
    def run(hidden: Tensor, step: Step[Tensor], cache: Tensor) -> Tensor:
        layout = (step.positions, step.offsets, step.past_lengths, step.prefix_lengths, step.block_tables)
        return run_op("paddle_infer_transformer", hidden, *layout, step.wanted_rows, cache, tensors, options)[0]

    return run


def _adding_op(spec: TransformerSpec, weights: PackedWeights, branch: str, layer: int) -> Callable[..., Tensor]:
    """(hidden, the branch's summed output) -> the residual stream after the branch."""
    names = [name for name in weights.tensors if name.startswith((f"{branch}.branch_norm.", f"{branch}.post_norm."))]
    if not names:
        return operator.add
    tensors, own_names = [weights.tensors[name] for name in names], ",".join(name.partition(".")[2] for name in names)
    sizes = {"layers": spec.layers, "layer": layer, "width": spec.width}
    options = as_options(**sizes, norm=spec.norm.kind, epsilon=spec.norm.epsilon, tensors=own_names)
    return lambda hidden, sums: run_op("paddle_infer_add_branch", hidden, sums, tensors, options)[0]


def split_stack_op(
    spec: TransformerSpec, weights: PackedWeights, all_reduce: AllReduce, tensors: list[Tensor], options: str
) -> TransformerOp:
    """The stack of one rank: a call for each partial sum."""
    together = sums_branches_together(spec, weights.tensors.__contains__)
    # What to run, and the branch whose norms follow it.
    parts = {"both": "feed_forward"} if together else {"attention": "attention", "feed_forward": "feed_forward"}
    layers = [
        [
            (stack_op(tensors, f"{options} branches={part} layer={layer}"), _adding_op(spec, weights, branch, layer))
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
