"""Reads a checkpoint's tensors, one at a time."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_infer.batch import Array
from paddle_infer.checkpoint.folder import check_file
from paddle_infer.checkpoint.pickles.paddle_file import open_paddle_file
from paddle_infer.checkpoint.pickles.torch_file import open_torch_file
from paddle_infer.checkpoint.safetensors_file import open_safetensors_file
from paddle_infer.checkpoint.stored import TYPE_NAMES, NotWeightsError, StoredTensor, Window, reading
from paddle_infer.checkpoint.weight_files import PADDLE_FILE, SAFETENSORS_FILE, indexed_tensors, weight_files
from paddle_infer.checkpoint.wrappers import unwrapped_keys
from paddle_infer.errors import TensorError, some_of
from paddle_infer.ops import paddle_internals
from paddle_infer.ops.host import float_type
from paddle_infer.quantization import CODINGS, MatrixFormat, QuantizedMatrix, Values, inputs_of
from paddle_infer.specs import WeightFormat

_FORMATS: dict[str, WeightFormat] = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_QUANTIZED = (*CODINGS, "float16")  # The last is for eight bits that no packed format holds.
_RECOMPUTED = (".inv_freq", ".position_ids", ".attn.bias", ".attn.masked_bias")  # Buffers, which hold no weights.


@dataclass(frozen=True)
class TensorEntry:
    file: Path
    stored_key: str
    shape: tuple[int, ...]
    dtype: str  # For a quantised matrix, which is always [outputs, inputs], the format that reading it gives.
    stored_as: str = ""  # The file's own name for a quantised matrix's type.
    is_widened: bool = False  # That type has no packed form of its own.
    input_order: Array | None = field(default=None, compare=False)  # As its QuantizedMatrix will have it.
    is_spare: bool = False  # It changes nothing, so the model need have no place for it.


def open_weight_file(file: Path, kind: str) -> tuple[dict[str, StoredTensor], bool]:
    """The file's tensors, and whether Paddle wrote it."""
    check_file(file)
    with reading(file):
        if kind == SAFETENSORS_FILE:
            return open_safetensors_file(file)
        tensors = open_paddle_file(file) if kind == PADDLE_FILE else open_torch_file(file)
        if not tensors:
            raise NotWeightsError("has no tensors at its top level")
    return tensors, kind == PADDLE_FILE


def _check_index(folder: Path, stored: Mapping[str, StoredTensor]) -> None:
    """Without its head, say, a model could still load, as one whose embedding is tied."""
    shards = indexed_tensors(folder)
    if lost := [key for key in shards if key not in stored and not key.endswith(_RECOMPUTED)]:
        shard = shards[lost[0]]
        raise TensorError(
            f"{folder / shard} lacks {some_of([key for key in lost if shards[key] == shard])}, which the index "
            "lists in it. Download or copy the index and all of its shards again."
        )


class Tensors:
    """The tensors of a checkpoint folder. Opening it reads only the files' structure."""

    from_paddle: bool = False

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, TensorEntry] = {}
        self._stored: dict[str, StoredTensor] = {}
        kind, files = weight_files(folder)
        for file in files:
            tensors, from_paddle = open_weight_file(file, kind)
            self.from_paddle |= from_paddle
            for key, tensor in tensors.items():
                if key in self.entries:
                    raise TensorError(
                        f"The tensor {key} is in both {self.entries[key].file} and {file}. "
                        "Save the checkpoint again into an empty folder."
                    )
                self.entries[key] = TensorEntry(file, key, tensor.shape, tensor.dtype)
            self._stored |= tensors
        _check_index(folder, self._stored)
        self._rekey(unwrapped_keys(self.entries))

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def rename(self, prefixes: Mapping[str, str]) -> None:
        """Replaces the first pattern that a key starts with, so that one table serves all its spellings."""

        def renamed(key: str) -> str:
            matches = ((re.match(pattern, key), prefix) for pattern, prefix in prefixes.items())
            return next((prefix + key[match.end() :] for match, prefix in matches if match), key)

        self._rekey(map(renamed, self.entries))

    def rename_endings(self, endings: Mapping[str, str]) -> None:
        def renamed(key: str) -> str:
            return next((key.removesuffix(old) + new for old, new in endings.items() if key.endswith(old)), key)

        self._rekey(map(renamed, self.entries))

    def _rekey(self, names: Iterable[str]) -> None:
        renamed: dict[str, TensorEntry] = {}
        for name, entry in zip(names, self.entries.values(), strict=True):
            if name in renamed:
                raise TensorError(
                    f"The tensors {renamed[name].stored_key} and {entry.stored_key} are two spellings of one. "
                    "Save the checkpoint again into an empty folder."
                )
            renamed[name] = entry
        self.entries = renamed

    def is_quantized(self, key: str) -> bool:
        return self.entries[key].dtype in _QUANTIZED

    def check_is_float(self, key: str) -> None:
        """A quantised matrix counts, as it can be read as floats."""
        if self.entries[key].dtype not in _FORMATS and not self.is_quantized(key):
            raise TensorError(
                f"The tensor {key} has type {self.entries[key].dtype}. "
                "Use a checkpoint with float32, float16 or bfloat16 weights."
            )

    def read(self, key: str, window: Window | None = None) -> Array:
        """An array of the caller's own, in the stored type. Float64 and quantised matrices come as float32."""
        self.check_is_float(key)
        entry = self.entries[key]
        if self.is_quantized(key):
            rows, *inputs = window or (slice(0, entry.shape[0]),)
            return self._read_dequantized(entry, rows)[(slice(None), *inputs)]
        dtype = float_type(_FORMATS[entry.dtype])
        bits = self._read_bits(entry, window)
        bits = bits.astype(bits.dtype.newbyteorder("="), copy=False)
        if entry.dtype != "F64":
            return bits.view(dtype)
        with np.errstate(over="ignore", invalid="ignore"):  # Loading refuses what is not finite, by name.
            return bits.view(np.float64).astype(dtype)

    def read_as_stored(self, key: str, window: Window | None = None) -> Values:
        """As `read`, but a quantised matrix stays so."""
        if self.entries[key].dtype not in CODINGS:
            return self.read(key, window)
        entry = self.entries[key]
        rows, *inputs = window or (slice(0, entry.shape[0]),)
        matrix = self._read_levels(entry, rows)
        return inputs_of(matrix, range(inputs[0].start, inputs[0].stop)) if inputs else matrix

    def read_integers(self, key: str) -> Array:
        entry = self.entries[key]
        bits = self._read_bits(entry, None)
        return bits.astype(f"{entry.dtype[0].lower()}{bits.itemsize}", copy=False)

    def _read_levels(self, entry: TensorEntry, rows: slice) -> QuantizedMatrix:
        """For the subclasses that have quantised entries."""
        raise NotImplementedError

    def _read_dequantized(self, entry: TensorEntry, rows: slice) -> Array:
        """A subclass whose levels are not exact gives the file's own values here."""
        return self._read_levels(entry, rows).dequantize()

    def _read_bits(self, entry: TensorEntry, window: Window | None) -> Array:
        stored = self._stored[entry.stored_key]
        with reading(entry.file):
            if not window:
                return stored.read()
            return stored.read_window(window) if stored.read_window else stored.read()[window].copy()

    def stored_format(self) -> WeightFormat:
        """The format that most of the matrices' values have."""
        sizes = Counter[WeightFormat]({"float32": 0})
        for entry in self.entries.values():
            if entry.dtype in _FORMATS and len(entry.shape) == 2:
                sizes[_FORMATS[entry.dtype]] += prod(entry.shape)
        return sizes.most_common(1)[0][0]

    def quantized_format(self) -> MatrixFormat | None:
        """The format that most of the quantised matrices have, if there are any."""
        counts = Counter(entry.dtype for entry in self.entries.values() if entry.dtype in _QUANTIZED)
        return counts.most_common(1)[0][0] if counts else None


class ArrayTensors(Tensors):
    """A state dict of NumPy arrays or Paddle tensors, each copied when it is read. uint16 stands for bfloat16."""

    def __init__(self, arrays: Mapping[str, Any], from_paddle: bool = False) -> None:
        self.from_paddle = from_paddle
        self._arrays = {key: it if isinstance(it, paddle.Tensor) else np.asarray(it) for key, it in arrays.items()}
        self.entries = {
            key: TensorEntry(Path(), key, tuple(it.shape), _type_of(it)) for key, it in self._arrays.items()
        }
        self._rekey(unwrapped_keys(self.entries))

    def _read_bits(self, entry: TensorEntry, window: Window | None) -> Array:
        values = self._arrays[entry.stored_key]
        if isinstance(values, np.ndarray):
            return values[window or ...].copy()
        if not paddle_internals.is_initialized(values):
            raise TensorError(f"The tensor {entry.stored_key} has no values yet. Load the model's weights first.")
        copied: Array = values.numpy()
        return copied[window].copy() if window else copied


def _type_of(values: Any) -> str:
    name = values.dtype.name if isinstance(values, np.ndarray) else str(values.dtype).removeprefix("paddle.")
    return "BF16" if name == "uint16" else TYPE_NAMES.get(name, name)
