"""Fills fused layers from a checkpoint."""

from collections.abc import Mapping, Sequence

import numpy as np

from paddle_infer.checkpoint.remap import Remapped, Rule, Slot, check_tensors, remap
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import TensorError
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.progress import progress_bar


def load_layers(layers: Mapping[str, FusedLayer], tensors: Tensors, rules: Sequence[Rule], ignored: str) -> None:
    """A rule's target is a layer's name, a dot, and one of its slots."""
    owners = {
        f"{name}.{key}": (layer, key, slot) for name, layer in layers.items() for key, slot in layer.slots().items()
    }
    slots = {target: slot for target, (_, _, slot) in owners.items()}
    check_tensors(tensors, rules, slots, ignored)

    # After the vectors, the largest matrices go first, while the packed weights do not yet take up their memory.
    ordered = sorted(rules, key=lambda rule: (slots[rule.target].inputs is not None, -slots[rule.target].held_values))
    total = sum(slots[rule.target].held_values * slots[rule.target].layers for rule in rules)
    with progress_bar("Loading", total) as advance:
        for tensor in remap(tensors, ordered, slots):
            _store(*owners[tensor.target], tensor)
            advance(tensor.values.size)
            del tensor  # Freed before the next one is read.
    for layer in layers.values():
        layer.bind()


def _store(layer: FusedLayer, key: str, slot: Slot, tensor: Remapped) -> None:
    if slot.inputs is None:
        _check_finite(tensor)
    try:
        layer.store(key, tensor.layer, tensor.values, slot)
    except UnfitWeightsError:
        _check_finite(tensor)
        raise TensorError(
            f"The tensor {' or '.join(tensor.keys)} has values too large for {layer.weights.weight_format}. "
            "Load the model with bfloat16 or float32 weights."
        ) from None


def _check_finite(tensor: Remapped) -> None:
    if not np.isfinite(tensor.values.astype(np.float32)).all():
        raise TensorError(
            f"The tensor {' or '.join(tensor.keys)} has non-finite values (NaN or infinity), so the logits "
            "would not be finite. Use an undamaged copy of the checkpoint."
        )
