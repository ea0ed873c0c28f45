"""Presents a checkpoint with a LoRA adapter merged into it, one tensor at a time."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import TypeVar

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.checkpoint.lora import Adapter, Stored, Update
from paddle_infer.checkpoint.lora_config import PeftConfig
from paddle_infer.checkpoint.stored import Window
from paddle_infer.checkpoint.tensors import TensorEntry, Tensors
from paddle_infer.errors import TensorError, some_of
from paddle_infer.ops.host import float_type
from paddle_infer.quantization import MatrixFormat, Values
from paddle_infer.specs import WeightFormat

T = TypeVar("T")

# An adapter's keys follow the classes that trained it, and a checkpoint's those that saved it. Both nest the same
# modules in other containers, from class to class and from one version of Transformers to the next.
_CONTAINERS = re.compile(r"\b(model|transformer|language_model)\.|(?<=vision_tower\.)vision_model\.")
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_SAMPLED_MATRICES = 4


@dataclass(frozen=True)
class BaseLayout:
    """What merging needs to know of the base's family. Keys are those that the base's tensors have now."""

    stored_names: Mapping[str, str]  # From each key to the name that it had before the family renamed it.
    vocabulary: Sequence[tuple[str, str]]  # The keys of an embedding and of its head.
    tied: bool
    is_transposed: Callable[[str], bool]  # Whether a layer's matrix is [inputs, outputs], as GPT-2's are.


@dataclass(frozen=True)
class _Merge:
    start: Stored
    update: Update | None = None
    inputs_first: bool = False

    def read(self) -> Array:
        values = self.start.read()
        if self.update:
            self.update.apply(values.T if self.inputs_first else values)
        return values


class MergedTensors(Tensors):
    """A tensor that the adapter updates is read as float32, so that it is rounded only once, when it is packed."""

    def __init__(self, base: Tensors, adapter: Adapter, layout: BaseLayout) -> None:
        self._base, self._layout = base, layout
        self._advice = _wrong_base_advice(adapter)
        self.float_format = base.stored_format()
        self._keys = {_bare(name): key for key, name in layout.stored_names.items()}
        if layout.tied:
            self._keys = {_bare(key): key for pair in layout.vocabulary for key in pair} | self._keys
        updates = self._by_key(adapter.updates, lambda update: update.up)
        overwritten, copies = (self._by_key(table, lambda it: it) for table in (adapter.overwritten, adapter.copies))
        self._check_every_layer_is_covered(adapter, updates, {*updates, *overwritten, *copies})

        starts = {key: Stored(base, key) for key in base.entries}
        keeps_tied = isinstance(adapter.config, PeftConfig) and adapter.config.keeps_tied
        for embedding, head in layout.vocabulary if layout.tied else ():
            if {embedding, head} & {*updates, *overwritten, *copies} and (tied := self._tied(embedding, head)):
                shared = overwritten.get(embedding) or overwritten.get(head) or tied
                starts |= {embedding: shared, head: shared}
                if keeps_tied and embedding in copies:
                    copies.setdefault(head, copies[embedding])
        for key, stored in (overwritten | copies).items():
            self._check_replaces(key, stored, starts[key])
            starts[key] = stored

        self.entries = {}
        self._merges: dict[str, _Merge] = {}  # By stored key, which outlasts renaming.
        for key, start in starts.items():
            merge = self._merge(key, start, updates.get(key))
            entry = replace(start.entry, stored_key=base.entries[key].stored_key if key in base else key)
            if merge.update:
                entry = TensorEntry(entry.file, entry.stored_key, merge.start.shape, "F32")
            self.entries[key], self._merges[entry.stored_key] = entry, merge

    def read(self, key: str, window: Window | None = None) -> Array:
        merge = self._merges[self.entries[key].stored_key]
        if not merge.update:
            return merge.start.tensors.read(merge.start.key, window)
        # A rank merges the whole matrix too: DoRA needs it, and its share then has the very same values.
        return merge.read()[window].copy() if window else merge.read()

    def read_as_stored(self, key: str, window: Window | None = None) -> Values:
        if not self.is_quantized(key):
            return self.read(key, window)
        return self._base.read_as_stored(self._merges[self.entries[key].stored_key].start.key, window)

    def stored_format(self) -> WeightFormat:
        return self.float_format

    def quantized_format(self) -> MatrixFormat | None:
        return self._base.quantized_format()

    def share_kept(self, weight_format: WeightFormat) -> float:
        """How much of the update is left after rounding to a float format, on a sample of the matrices.

        Rounding is not mere noise here. The base's weights are values of the format already, so a change of less
        than half a step always rounds to no change.
        """
        merges = [it for it in self._merges.values() if it.update and it.update.down]
        # The smaller half, which spares the memory of several copies of an embedding.
        merges = sorted(merges, key=lambda it: prod(it.start.shape))[: (len(merges) + 1) // 2]
        kept = whole = 0.0
        for merge in merges[:: -(-len(merges) // _SAMPLED_MATRICES) or 1]:
            before, after = merge.start.read(), merge.read()
            change = after - before
            with np.errstate(over="ignore", invalid="ignore"):  # Loading names a value that is too large.
                rounded = [it.astype(float_type(weight_format)).astype(np.float32) for it in (before, after)]
                kept += float(np.sum((rounded[1] - rounded[0]) * change, dtype=np.float64))
            whole += float(np.sum(change * change, dtype=np.float64))
        return kept / whole if whole else 1.0

    def _by_key(self, table: Mapping[str, T], stored: Callable[[T], Stored]) -> dict[str, T]:
        if strays := [stored(it).entry.stored_key for name, it in table.items() if _bare(name) not in self._keys]:
            raise TensorError(
                f"The base model has nothing that matches the adapter's {some_of(strays)}. {self._advice}"
            )
        found = {self._keys[_bare(name)]: it for name, it in table.items()}
        if len(found) < len(table):
            raise TensorError("The adapter has a tensor under two spellings. Save it again into an empty folder.")
        return found

    def _check_every_layer_is_covered(self, adapter: Adapter, updates: Mapping[str, Update], covered: set[str]) -> None:
        """Shapes alone would let an adapter onto a deeper model of the same width."""
        modules = {_LAYER_NUMBER.sub("#", key, 1): update.module for key, update in updates.items()}
        for key in self._base.entries:
            number, sibling = _LAYER_NUMBER.search(key), modules.get(_LAYER_NUMBER.sub("#", key, 1))
            if number and sibling and key not in covered:
                module = _LAYER_NUMBER.sub(number[0], sibling, 1)
                if adapter.config.surely_targets(module):
                    raise TensorError(
                        f"The adapter has no tensors for {module}, which the base model has and which "
                        f"target_modules covers. {self._advice}"
                    )

    def _tied(self, embedding: str, head: str) -> Stored | None:
        """None if both are stored, and differ."""
        stored = [key for key in (embedding, head) if key in self._base]
        if not stored:
            raise TensorError(f"The checkpoint is missing the tensor {embedding}. Download or save it again.")
        is_one = len(stored) == 1 or np.array_equal(self._base.read(embedding), self._base.read(head))
        return Stored(self._base, stored[0]) if is_one else None

    def _as_floats(self, key: str, start: Stored) -> Stored:
        """A quantised matrix has its outputs first, whatever the family's floats have."""
        return replace(start, transposed=start.tensors.is_quantized(start.key) and self._layout.is_transposed(key))

    def _check_replaces(self, key: str, stored: Stored, old: Stored) -> None:
        shape, (embedding, head) = self._as_floats(key, old).shape, self._layout.vocabulary[0]
        resizable = key in (embedding, head, head.removesuffix("weight") + "bias")
        if len(stored.shape) != len(shape) or stored.shape[resizable:] != shape[resizable:]:
            raise TensorError(
                f"The adapter's {stored.entry.stored_key} has shape {list(stored.shape)}, but the base model's has "
                f"{list(shape)}. {self._advice}"
            )

    def _merge(self, key: str, start: Stored, update: Update | None) -> _Merge:
        if update is None:
            return _Merge(start)
        start = self._as_floats(key, start)
        # An embedding's inputs are its rows. `fan_in_fan_out` cannot tell, as it is one flag for all modules.
        inputs_first = self._layout.is_transposed(key) or bool(update.down and ".lora_embedding_" in update.down.key)
        shape = start.shape[::-1] if inputs_first else start.shape
        if not update.fits(shape):
            own = [update.up.shape[0], *(update.down.shape[1:] if update.down else ())]
            raise TensorError(
                f"The adapter is for a {update.module} of shape {own}, but the base model's has {list(shape)}. "
                f"{self._advice}"
            )
        return _Merge(start, update, inputs_first)


def _bare(name: str) -> str:
    # PaddleOCR-VL's projector is stored under another name than its module has.
    return _CONTAINERS.sub("", name).replace("mlp_AR.", "projector.")


def _wrong_base_advice(adapter: Adapter) -> str:
    base = adapter.config.base
    return f"Give the model that the adapter was trained on{f', which its config names as {base!r}' if base else ''}."
