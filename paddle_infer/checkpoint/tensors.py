"""Reads a checkpoint's tensors, one at a time."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_infer.batch import Array
from paddle_infer.config import WeightFormat
from paddle_infer.errors import CheckpointError
from paddle_infer.files import read_json
from paddle_infer.ops.host import float_type

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_FORMATS: dict[str, WeightFormat] = {"F64": "float32", "F32": "float32", "F16": "float16", "BF16": "bfloat16"}


@dataclass(frozen=True)
class TensorEntry:
    file: Path
    stored_key: str
    shape: tuple[int, ...]
    dtype: str


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).exists():
        return [folder / WEIGHTS_FILE]
    if not (folder / INDEX_FILE).exists():
        raise CheckpointError(
            f"{folder} has neither {WEIGHTS_FILE} nor {INDEX_FILE}. Only safetensors weights are read; "
            "Transformers' `save_pretrained` writes them."
        )
    shards = read_json(folder / INDEX_FILE).get("weight_map")
    if not isinstance(shards, dict) or not all(isinstance(n, str) and Path(n).name == n for n in shards.values()):
        raise CheckpointError(f"{folder / INDEX_FILE} must map tensors to files in its own folder. Save it again.")
    return [folder / name for name in sorted(set(shards.values()))]


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as reader:
            yield reader
    except SafetensorError as error:
        raise CheckpointError(f"{file} is cut off or damaged ({error}). Download or copy it again.") from None
    except OSError:
        raise CheckpointError(f"{file} is missing or cannot be read. Download or copy it again.") from None


class Tensors:
    """The tensors of a checkpoint folder. Opening it reads only the files' headers."""

    def __init__(self, folder: Path) -> None:
        self.entries: dict[str, TensorEntry] = {}
        for file in weight_files(folder):
            with _opened(file) as reader:
                for key in reader.keys():  # noqa: SIM118 - the reader is not a mapping
                    if key in self.entries:
                        raise CheckpointError(
                            f"The tensor {key} is in both {self.entries[key].file} and {file}. "
                            "Save the checkpoint again into an empty folder."
                        )
                    view = reader.get_slice(key)
                    self.entries[key] = TensorEntry(file, key, tuple(view.get_shape()), view.get_dtype())

    def __contains__(self, key: str) -> bool:
        return key in self.entries

    def rename(self, prefixes: Mapping[str, str]) -> None:
        """Replaces the first pattern that a key starts with, so that one table serves all its spellings."""
        renamed: dict[str, TensorEntry] = {}
        for key, entry in self.entries.items():
            matches = ((re.match(pattern, key), prefix) for pattern, prefix in prefixes.items())
            name = next((prefix + key[match.end() :] for match, prefix in matches if match), key)
            if name in renamed:
                raise CheckpointError(
                    f"The tensors {renamed[name].stored_key} and {key} are two spellings of one. "
                    "Save the checkpoint again into an empty folder."
                )
            renamed[name] = entry
        self.entries = renamed

    def check_is_float(self, key: str) -> None:
        if self.entries[key].dtype not in _FORMATS:
            raise CheckpointError(
                f"The tensor {key} has type {self.entries[key].dtype}. "
                "Use a checkpoint with float32, float16 or bfloat16 weights."
            )

    def read(self, key: str) -> Array:
        self.check_is_float(key)
        float_type(_FORMATS[self.entries[key].dtype])  # The reader looks the type up by name.
        # A file that stayed mapped would count against this process's memory as it is read.
        with _opened(self.entries[key].file) as reader:
            values: Array = reader.get_tensor(self.entries[key].stored_key)
        return values.astype(np.float32) if values.dtype == np.float64 else values

    def stored_format(self) -> WeightFormat:
        """The format that most of the matrices' values have."""
        sizes = Counter[WeightFormat]({"float32": 0})
        for entry in self.entries.values():
            if entry.dtype in _FORMATS and len(entry.shape) == 2:
                sizes[_FORMATS[entry.dtype]] += prod(entry.shape)
        return sizes.most_common(1)[0][0]


class ArrayTensors(Tensors):
    """A state dict that is in memory already."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        self.entries = {key: TensorEntry(Path(), key, values.shape, "F32") for key, values in arrays.items()}

    def read(self, key: str) -> Array:
        return self._arrays[key].astype(np.float32)
