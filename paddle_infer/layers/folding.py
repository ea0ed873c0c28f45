"""Folds the input order of a feed-forward's second matrix into the rows of its first.

The activation treats each value alone, so the result is the same. The op then has nothing to reorder, and ranks can cut
the second matrix between its groups.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from paddle_infer.checkpoint.remap import Rule
from paddle_infer.checkpoint.tensors import Tensors

_BRANCH, _SECOND = "feed_forward.", "output.weight"
_INVOLVED = ("input.weight", "input.bias", _SECOND)


def folded(rule: Rule, rules: Mapping[str, Rule], tensors: Tensors, layer: int) -> Rule:
    """The rule for this layer of a load that keeps levels. `rules` are by their targets."""
    stack, _, name = rule.target.rpartition(_BRANCH)
    if name not in _INVOLVED:
        return rule
    involved = {each: rules[target] for each in _INVOLVED if (target := stack + _BRANCH + each) in rules}
    keys = involved[_SECOND].keys(layer)
    order = tensors.entries[keys[0]].input_order if len(keys) == 1 else None
    if order is None or any(it.needs_whole or it.interleaved_heads for it in involved.values()):
        return rule
    if name == _SECOND:
        return replace(rule, inputs_come_ordered=True)
    # Both halves, if the first matrix is gated.
    return replace(rule, row_order=lambda rows: np.add.outer(np.arange(0, rows, len(order)), order).ravel())
