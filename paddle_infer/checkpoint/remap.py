"""Remaps a state dict by a table: renames, transposes, reorders, fuses and shards its tensors."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.stored import Window
from paddle_infer.checkpoint.tensors import Tensors
from paddle_infer.errors import TensorError, some_of
from paddle_infer.quantization import QuantizedMatrix, Values, as_floats, inputs_of, joined, rows_of

SAME_MODEL = "Check that the weights and config.json are of the same causal language model."

_Reader = Callable[[str, Window | None], Values]


@dataclass(frozen=True)
class Rule:
    """Makes one of our tensors out of the checkpoint's."""

    target: str
    sources: tuple[str, ...]  # Joined along the outputs; `{}` is the layer's number. None at all: ones.
    transposed: bool = False  # Stored as [inputs, outputs].
    interleaved_heads: int = 0  # Stored as [heads, 3, head size] rather than [3, heads, head size].
    skipped_rows: int = 0
    first_layer: int = 0
    parts: tuple[int, ...] | None = None  # Each source's outputs, where the slot does not tell.
    stored_shape: tuple[int, ...] | None = None  # If it is not the slot's: reshaped, or a lone value repeated.
    transform: Callable[[Array], Array] | None = None  # Applied in float32.
    row_order: Callable[[int], Array] | None = None  # From the number of joined rows, which of them each of ours is.
    inputs_come_ordered: bool = False  # The layer before gives them in the quantised source's `input_order`.

    @property
    def needs_whole(self) -> bool:
        """Whether a rank must assemble all of the tensor to take its share."""
        return bool(self.transform or self.stored_shape or self.row_order or self.inputs_come_ordered)

    def keys(self, layer: int) -> list[str]:
        return [source.format(layer + self.first_layer) for source in self.sources]


def module(target: str, *sources: str, bias: bool = True, **layout: Any) -> list[Rule]:
    """The rules for a module's weight and, if it has one, its bias."""
    weight = Rule(f"{target}.weight", tuple(f"{source}.weight" for source in sources), **layout)
    biases = tuple(f"{source}.bias" for source in sources)
    return [weight, replace(weight, target=f"{target}.bias", sources=biases, transposed=False)] if bias else [weight]


@dataclass(frozen=True)
class Share:
    """What one tensor-parallel rank holds of a slot."""

    outputs: tuple[range, ...]  # Runs of the whole tensor's outputs, which it lays end to end.
    inputs: range | None = None  # By default, all.
    zeros: bool = False  # For a bias that another rank adds.


@dataclass(frozen=True)
class Slot:
    """The shape of one of our tensors, and how many layers have one."""

    parts: tuple[int, ...]  # The outputs of each fused part.
    inputs: int | None = None  # None for a vector.
    layers: int = 1
    gated: bool = False
    share: Share | None = None  # The fields above describe the whole tensor all the same.

    @property
    def held_values(self) -> int:
        """In one layer."""
        share = self.share or Share((range(sum(self.parts)),))
        return sum(map(len, share.outputs)) * len(share.inputs or range(self.inputs or 1))


@dataclass(frozen=True)
class Remapped:
    target: str
    layer: int
    keys: list[str]
    values: Values


def check_tensors(tensors: Tensors, rules: Sequence[Rule], slots: Mapping[str, Slot], ignored: str) -> None:
    """Accounts for every tensor before any is read. `ignored` is a pattern for keys that hold no weights."""
    expected = {
        key: shape[::-1] if rule.transposed and not rule.stored_shape and _is_quantized(tensors, key) else shape
        for rule in rules
        for layer in range(slots[rule.target].layers)
        for key, shape in zip(rule.keys(layer), _source_shapes(rule, slots[rule.target]), strict=False)
    }
    missing = [key for key in expected if key not in tensors]
    unexpected = [
        entry.stored_key
        for key, entry in tensors.entries.items()
        if key not in expected and not entry.is_spare and not re.fullmatch(ignored, key)
    ]
    faults = [_list_keys(kind, keys) for kind, keys in (("missing", missing), ("unexpected", unexpected)) if keys]
    if faults:
        raise TensorError(f"The checkpoint does not fit its config: {'; '.join(faults)}. {SAME_MODEL}")
    for key, shape in expected.items():
        tensors.check_is_float(key)
        if tensors.entries[key].shape != shape:
            raise TensorError(
                f"The tensor {tensors.entries[key].stored_key} has shape {list(tensors.entries[key].shape)}, "
                f"but the config implies {list(shape)}. {SAME_MODEL}"
            )


def remap_layer(tensors: Tensors, rule: Rule, slot: Slot, layer: int, keep_levels: bool = False) -> Remapped:
    """One layer's vector, or its matrix as [outputs, inputs].

    With `keep_levels`, a matrix that is stored quantised stays so, unless its rule needs floats.
    """
    read = partial(_read, tensors, rule, keep_levels and not (rule.transform or rule.stored_shape))
    keys = rule.keys(layer)
    values = _assemble_share(tensors, read, rule, slot, keys) if slot.share else _assemble(read, rule, slot, keys)
    return Remapped(rule.target, layer, keys, values)


def take_share(whole: Values, share: Share) -> Values:
    own = rows_of(whole, np.concatenate([np.arange(run.start, run.stop) for run in share.outputs]))
    return inputs_of(own, share.inputs) if share.inputs else own


def _is_quantized(tensors: Tensors, key: str) -> bool:
    return key in tensors and tensors.is_quantized(key)


def _is_transposed(tensors: Tensors, rule: Rule, key: str) -> bool:
    return rule.transposed and not tensors.is_quantized(key)


def _read(tensors: Tensors, rule: Rule, keep_levels: bool, key: str, window: Window | None) -> Values:
    if _is_transposed(tensors, rule, key):
        return tensors.read(key, window and window[::-1]).T
    return tensors.read_as_stored(key, window) if keep_levels else tensors.read(key, window)


def _assemble(read: _Reader, rule: Rule, slot: Slot, keys: list[str]) -> Values:
    if not keys:
        return np.ones(sum(slot.parts), np.float32)
    values = joined([read(key, None) for key in keys])
    if rule.inputs_come_ordered:
        assert isinstance(values, QuantizedMatrix)
        values = replace(values, input_order=None)
    if rule.skipped_rows:
        values = rows_of(values, slice(rule.skipped_rows, None))
    if rule.row_order:
        values = rows_of(values, rule.row_order(values.shape[0]))
    if rule.transform:
        values = rule.transform(as_floats(values).astype(np.float32))
    if rule.stored_shape:
        return np.resize(as_floats(values), (sum(slot.parts), slot.inputs) if slot.inputs else sum(slot.parts))
    return _by_kind(values, rule.interleaved_heads) if rule.interleaved_heads else values


def _assemble_share(tensors: Tensors, read: _Reader, rule: Rule, slot: Slot, keys: list[str]) -> Values:
    share = slot.share
    assert share is not None
    if share.zeros:
        return np.zeros(slot.held_values, np.float32)
    inputs = share.inputs or range(slot.inputs or 0)
    columns = (slice(inputs.start, inputs.stop),) if inputs else ()
    by_heads = len(share.outputs) == 3  # Its queries, keys and values: one run of an interleaved tensor.
    if rule.needs_whole or not keys or (rule.interleaved_heads and not by_heads):
        return take_share(_assemble(read, rule, slot, keys), share)

    def read_rows(start: int, stop: int) -> Iterator[Values]:
        """These rows of the sources as they lie end to end."""
        first = -rule.skipped_rows
        for key in keys:
            count = tensors.entries[key].shape[-1 if _is_transposed(tensors, rule, key) else 0]
            rows = slice(max(start - first, 0), min(stop - first, count))
            if rows.start < rows.stop:
                yield read(key, (rows, *columns))
            first += count

    if rule.interleaved_heads:
        queries = share.outputs[0]
        heads = rule.interleaved_heads * len(queries) // slot.parts[0]
        return _by_kind(joined([*read_rows(3 * queries.start, 3 * queries.stop)]), heads)
    return joined([part for run in share.outputs for part in read_rows(run.start, run.stop)])


def _by_kind(interleaved: Values, heads: int) -> Values:
    """All queries, then all keys, then all values."""
    return rows_of(interleaved, np.arange(interleaved.shape[0]).reshape(heads, 3, -1).swapaxes(0, 1).ravel())


def _source_shapes(rule: Rule, slot: Slot) -> list[tuple[int, ...]]:
    if rule.stored_shape:
        return [rule.stored_shape]
    rows = (rule.parts or slot.parts) if len(rule.sources) > 1 else (sum(slot.parts) + rule.skipped_rows,)
    if slot.inputs is None:
        return [(count,) for count in rows]
    return [(slot.inputs, count) if rule.transposed else (count, slot.inputs) for count in rows]


def _list_keys(kind: str, keys: list[str]) -> str:
    return f"{kind} tensor{'s' if len(keys) > 1 else ''} {some_of(keys)}"
