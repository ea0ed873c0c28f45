"""Fills fused layers from a checkpoint."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from paddle_infer.checkpoint.remap import Remapped, Rule, Slot, check_tensors, remap_layer
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import TensorError
from paddle_infer.layers.calibrated import CalibratedMatrices
from paddle_infer.layers.folding import folded
from paddle_infer.layers.fused import FusedLayer
from paddle_infer.ops.backend import UnfitWeightsError
from paddle_infer.progress import progress_bar
from paddle_infer.quantization import CODINGS, QuantizedMatrix, as_floats


def slots_by_target(layers: Mapping[str, FusedLayer]) -> dict[str, Slot]:
    """A rule's target is a layer's name, a dot, and one of its slots."""
    return {f"{name}.{key}": slot for name, layer in layers.items() for key, slot in layer.slots().items()}


def load_layers(
    layers: Mapping[str, FusedLayer],
    tensors: Tensors,
    rules: Sequence[Rule],
    ignored: str,
    calibrated: CalibratedMatrices | None = None,
) -> str | None:
    """The calibrated matrices take the place of the checkpoint's. Tells what became of any quantised ones."""
    owners = {f"{name}.{key}": (layer, key) for name, layer in layers.items() for key in layer.slots()}
    slots = slots_by_target(layers)
    check_tensors(tensors, rules, slots, ignored)
    is_quantized = tensors.quantized_format() is not None
    by_target, outcomes = {rule.target: rule for rule in rules}, Counter[str]()

    # After the vectors, the largest matrices go first, while the packed weights do not yet take up their memory.
    ordered = sorted(rules, key=lambda rule: (slots[rule.target].inputs is not None, -slots[rule.target].held_values))
    total = sum(slots[rule.target].held_values * slots[rule.target].layers for rule in rules)
    with progress_bar("Loading", total) as advance:
        for rule in ordered:
            (layer, key), slot = owners[rule.target], slots[rule.target]
            if calibrated and rule.target in calibrated:
                for index in range(slot.layers):
                    layer.store(key, index, calibrated.read(rule.target, index, slot.share), slot)
                    advance(slot.held_values)
                continue
            coding = CODINGS.get(layer.weights.weight_format)
            for index in range(slot.layers):
                own_rule = folded(rule, by_target, tensors, index) if coding else rule
                tensor = remap_layer(tensors, own_rule, slot, index, keep_levels=coding is not None)
                is_float_matrix = slot.inputs and not isinstance(tensor.values, QuantizedMatrix)
                if is_quantized and is_float_matrix and coding and coding.bits == 4:
                    # The file's maker spared this matrix, so it keeps eight bits.
                    tensor = replace(tensor, values=QuantizedMatrix.nearest(as_floats(tensor.values)))
                _store(layer, key, slot, tensor)
                outcomes.update(_outcomes(tensors, tensor, layer.weights.weight_format))
                advance(tensor.values.size)
                del tensor  # Freed before the next one is read.
    for layer in layers.values():
        layer.bind()
    return "; ".join(outcome for outcome, _ in outcomes.most_common()) or None


def _outcomes(tensors: Tensors, tensor: Remapped, format_of_floats: str) -> Iterator[str]:
    """What each quantised source has become."""
    held = tensor.values.format if isinstance(tensor.values, QuantizedMatrix) else format_of_floats
    for entry in (tensors.entries[key] for key in tensor.keys if tensors.is_quantized(key)):
        is_widened = entry.is_widened if held == entry.dtype else held in CODINGS
        yield f"{entry.stored_as or entry.dtype} {'widened to' if is_widened else 'as'} {held}"


def _store(layer: FusedLayer, key: str, slot: Slot, tensor: Remapped) -> None:
    if slot.inputs is None:
        _check_finite(tensor)
    try:
        layer.store(key, tensor.layer, tensor.values, slot)
    except UnfitWeightsError:
        raise unfit_error(tensor, layer.weights.weight_format) from None


def unfit_error(tensor: Remapped, weight_format: str) -> TensorError:
    _check_finite(tensor)
    return TensorError(
        f"The tensor {' or '.join(tensor.keys)} has values too large for {weight_format}. "
        "Load the model with bfloat16 or float32 weights."
    )


def _check_finite(tensor: Remapped) -> None:
    values = tensor.values
    if not (
        values.is_finite() if isinstance(values, QuantizedMatrix) else np.isfinite(values.astype(np.float32)).all()
    ):
        raise TensorError(
            f"The tensor {' or '.join(tensor.keys)} has non-finite values (NaN or infinity), so the logits "
            "would not be finite. Use an undamaged copy of the checkpoint."
        )
