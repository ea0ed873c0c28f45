"""Presents a GGUF file's tensors with Transformers' keys, order of rows and norms."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
from gguf import GGMLQuantizationType as Type
from gguf import dequantize

from paddle_infer.batch import Array
from paddle_infer.checkpoint.gguf.architectures import Architecture
from paddle_infer.checkpoint.gguf.blocks import BLOCK_TYPES, unpack_rows
from paddle_infer.checkpoint.gguf.header import TensorInfo
from paddle_infer.checkpoint.settings import Settings
from paddle_infer.checkpoint.stored import Window, bits_type, read_range, reading
from paddle_infer.checkpoint.tensors import TensorEntry, Tensors
from paddle_infer.errors import CheckpointError, TensorError, some_of
from paddle_infer.quantization import QuantizedMatrix

_TYPES = (Type.F32, Type.F16, Type.BF16, *BLOCK_TYPES)
_NAME = re.compile(r"(?:blk\.(?P<layer>[0-9]+)\.)?(?P<module>\w+)(?P<kind>\.weight|\.bias)")


def check_types(tensors: Mapping[str, TensorInfo]) -> None:
    if others := {name: info for name, info in tensors.items() if info.type not in _TYPES}:
        names = ", ".join(sorted({info.type.name for info in others.values()}))
        raise CheckpointError(
            f"{next(iter(others.values())).file} has tensors of type {names} ({some_of(list(others), 2)}), which is "
            f"not supported. The types that are: {', '.join(kind.name for kind in _TYPES)}. "
            "Use a file such as Q4_K_M, Q5_K_M or Q8_0."
        )


def read_floats(info: TensorInfo) -> Array:
    """float32."""
    with reading(info.file):
        return _as_floats(read_range(info.file, info.start, info.size), info.type).reshape(info.shape)


def _as_floats(content: Array, kind: Type) -> Array:
    with np.errstate(all="ignore"):  # Loading refuses what is not finite, by name.
        return dequantize(content, kind)


@dataclass(frozen=True)
class _View:
    """One of Transformers' tensors: a run of a stored tensor's rows, and what was done to them."""

    info: TensorInfo
    rows: range
    paired_head: int = 0  # The size of a head whose rotary pairs are neighbours.
    whole_gain: bool = False
    transposed: bool = False

    def entry(self, label: str) -> TensorEntry:
        info, shape = self.info, (len(self.rows), *self.info.shape[1:])
        if len(shape) != 2:
            return TensorEntry(info.file, label, shape, "F32")
        if block := BLOCK_TYPES.get(info.type):
            return TensorEntry(info.file, label, shape, block.format, info.type.name, block.is_widened)
        return TensorEntry(info.file, label, shape[::-1] if self.transposed else shape, info.type.name)

    def stored_rows(self, rows: slice) -> Array:
        """Which of the stored rows these are."""
        indices = np.arange(self.rows.start, self.rows.stop)
        if self.paired_head:
            indices = indices.reshape(-1, self.paired_head // 2, 2).swapaxes(1, 2).ravel()
        return indices[rows]

    def read_bytes(self, rows: slice) -> Array:
        """Of a matrix, as [rows, bytes]."""
        info, indices = self.info, self.stored_rows(rows)
        first, count, row_bytes = int(indices.min()), int(np.ptp(indices)) + 1, info.size // info.shape[0]
        with reading(info.file):
            content = read_range(info.file, info.start + first * row_bytes, count * row_bytes).reshape(count, -1)
        return content[indices - first] if self.paired_head else content


class GgufTensors(Tensors):
    def __init__(self, tensors: Mapping[str, TensorInfo], architecture: Architecture, config: Settings) -> None:
        self._views: dict[str, _View] = {}  # By stored key, which outlasts renaming.
        self.entries = {}
        for name, info in tensors.items():
            for key, label, view in _views(name, info, architecture, config):
                if key in self.entries:
                    raise TensorError(
                        f"{info.file} has both {self.entries[key].stored_key} and {label}. Convert the model again."
                    )
                self._views[label], self.entries[key] = view, view.entry(label)

    def _read_levels(self, entry: TensorEntry, rows: slice) -> QuantizedMatrix:
        view = self._views[entry.stored_key]
        return unpack_rows(view.info.type, view.read_bytes(rows))

    def _read_dequantized(self, entry: TensorEntry, rows: slice) -> Array:
        view = self._views[entry.stored_key]
        return _as_floats(view.read_bytes(rows), view.info.type)

    def _read_bits(self, entry: TensorEntry, window: Window | None) -> Array:
        view, whole = self._views[entry.stored_key], slice(None)
        if len(entry.shape) != 2:
            values = read_floats(view.info)[view.stored_rows(whole)][window or ...]
            return values - 1 if view.whole_gain else values
        rows, inputs = (*(window or ()), whole, whole)[:2][:: -1 if view.transposed else 1]
        bits = view.read_bytes(rows).view(bits_type(entry.dtype, big_endian=False))[:, inputs]
        return bits.T if view.transposed else bits


def _views(
    name: str, info: TensorInfo, architecture: Architecture, config: Settings
) -> Iterator[tuple[str, str, _View]]:
    """Each with its key, and its name for messages. An unknown tensor keeps its name, and loading refuses it."""
    view, match = _View(info, range(info.shape[0])), _NAME.fullmatch(name)
    if not match:
        yield name, name, view
        return
    layer, stored, kind = match.groups()
    prefix = "blk.{}." if layer else ""
    head_size, heads, kv_heads = map(config.size, ("head_dim", "num_attention_heads", "num_key_value_heads"))
    parts = {stored: view.rows}
    if stored == "attn_qkv" and prefix + stored not in architecture.modules:
        keys, values = heads * head_size, (heads + kv_heads) * head_size
        parts = {"attn_q": view.rows[:keys], "attn_k": view.rows[keys:values], "attn_v": view.rows[values:]}
    for module, rows in parts.items():
        label = name if module == stored else f"{name} (its {module})"
        target = architecture.modules.get(prefix + module)
        is_paired = architecture.neighbour_pairs and module in ("attn_q", "attn_k")
        part = replace(
            view,
            rows=rows,
            paired_head=head_size * is_paired,
            whole_gain=architecture.whole_gains and module.endswith("norm"),
            transposed=architecture.transposed and bool(layer),
        )
        yield target.format(layer) + kind if target else label, label, part
