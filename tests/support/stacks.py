"""Random transformer stacks, built straight from a spec on any backend."""

import numpy as np

from paddle_infer.batch import ModelInputs, Run, Step, blocks_for, pack_step
from paddle_infer.checkpoint.remap import Rule, remap_layer
from paddle_infer.checkpoint.tensors import ArrayTensors
from paddle_infer.layers.cache import KVCache
from paddle_infer.layers.stack import FusedMultiTransformer
from paddle_infer.ops.host import as_tensor
from paddle_infer.specs import WHOLE, LayerSpec, RotarySpec, TransformerSpec

MATRICES = [f"{branch}.{end}" for branch in ("attention", "feed_forward") for end in ("input", "output")]
SMALL_STACK = TransformerSpec((LayerSpec(30, "relu", rotary=RotarySpec((1.0, 0.1))),) * 2, 20, 4, 2, 6)


def random_stack(spec, backend, weight_format, vectors, seed=0, shard=WHOLE):
    """`vectors` names the optional slots to fill: norms' weights, and biases."""
    stack = FusedMultiTransformer(spec, backend, weight_format, shard)
    random = np.random.default_rng(seed)
    matrices = [f"{branch}.{end}.weight" for branch in spec.branches for end in ("input", "output")]
    for name in matrices + sorted(vectors):
        slot = stack.slots()[name]
        shape = (spec.layers, sum(slot.parts), slot.inputs) if slot.inputs else (spec.layers, sum(slot.parts))
        spread = (0, slot.inputs**-0.5) if slot.inputs else (name.endswith("weight"), 0.2)
        whole = {str(layer): values for layer, values in enumerate(random.normal(*spread, shape).astype(np.float32))}
        tensors, rule = ArrayTensors(whole), Rule(name, ("{}",))
        for layer in range(slot.layers):
            stack.store(name, layer, remap_layer(tensors, rule, slot, layer).values, slot)
    stack.bind()
    return stack


def as_step(runs):
    return Step(*map(as_tensor, pack_step(runs, 1)))


def random_axes(spec, tokens, random):
    """The extra of a stack whose rotary has axes."""
    if not (spec.kind.rotary and spec.kind.rotary.axes):
        return {}
    return {"rotary_positions": as_tensor(random.integers(0, 90, (tokens, max(spec.kind.rotary.axes) + 1), np.int32))}


def run_in_two_steps(stack, lengths, prefix_lengths, seed=0):
    """Runs each sequence's first `length` tokens, then 2 more. Returns the last 3 rows of each, step by step."""
    random = np.random.default_rng(seed)
    per_sequence = blocks_for(max(lengths) + 2)
    tables = random.permutation(len(lengths) * per_sequence).reshape(len(lengths), -1).tolist()
    cache = KVCache(stack.cache_spec(), len(lengths) * per_sequence, stack.backend.place)
    outputs = []
    for pasts, counts in (([0] * len(lengths), lengths), (lengths, [2] * len(lengths))):
        runs = [
            Run([0] * count, past, table, min(count, 3), ModelInputs(prefix_length=prefix))
            for past, count, table, prefix in zip(pasts, counts, tables, prefix_lengths, strict=True)
        ]
        hidden = random.normal(size=(sum(counts), stack.spec.width)).astype(np.float32)
        extras = random_axes(stack.spec, len(hidden), random)
        outputs.append(stack(as_tensor(hidden), as_step(runs), cache.tensor, **extras).numpy())
    return np.concatenate(outputs)
