"""Calls a stack of layers: whole, or for one of several ranks, a branch at a time."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import paddle
from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.ops.backend import TransformerOp, sums_branches_together
from paddle_infer.ops.native.weights import PackedWeights, as_options, run_op
from paddle_infer.specs import AllReduce, TransformerSpec


class _Part(NamedTuple):
    """What a rank runs before one all-reduce, and after it."""

    partial_sums: TransformerOp
    add: Callable[..., Tensor]
    reads_previous_input: bool  # As the feed-forward of a parallel residual does.
    drops_rows: bool  # Its sums are only of the step's wanted rows.


def stack_op(tensors: list[Tensor], options: str) -> TransformerOp:
    def run(hidden: Tensor, step: Step[Tensor], cache: Tensor, **extras: Tensor) -> Tensor:
        layout = (step.positions, step.offsets, step.past_lengths, step.prefix_lengths, step.block_tables)
        named = (tensors, options)
        if extras:  # They travel in the list of named tensors.
            named = [*extras.values(), *tensors], options.replace("tensors=", f"tensors={','.join(extras)},")
        return run_op("paddle_infer_transformer", hidden, *layout, step.wanted_rows, cache, *named)[0]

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
    parallel = spec.kind.parallel_residual
    # The op's `branches` option, and the branch whose norms follow it.
    branches = {"both": "feed_forward"} if together else {"attention": "attention", "feed_forward": "feed_forward"}
    parts = [
        _Part(
            stack_op(tensors, f"{options} branches={name} layer={layer}"),
            _adding_op(spec, weights, branch, layer),
            reads_previous_input=parallel and name == "feed_forward",
            drops_rows=layer == spec.layers - 1 and name != "feed_forward",
        )
        for layer in range(spec.layers)
        for name, branch in branches.items()
    ]

    def run(hidden: Tensor, step: Step[Tensor], cache: Tensor, **extras: Tensor) -> Tensor:
        previous = hidden
        for partial_sums, add, reads_previous_input, drops_rows in parts:
            sums = all_reduce(partial_sums(previous if reads_previous_input else hidden, step, cache, **extras))
            previous = paddle.gather(hidden, step.wanted_rows) if drops_rows else hidden
            hidden = add(previous, sums)
        return hidden

    return run
