"""Reads safetensors, as Transformers and PaddleNLP write them."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from paddle_infer.batch import Array
from paddle_infer.checkpoint.stored import MalformedError, StoredTensor, Window

_PADDLE_FORMATS = ("np", "pd", "paddle")  # PaddleNLP saves through NumPy.


def open_safetensors_file(file: Path) -> tuple[dict[str, StoredTensor], bool]:
    """Also tells whether the metadata says that Paddle wrote the file."""
    tensors = {}
    with _opened(file) as reader:
        writer = (reader.metadata() or {}).get("format")
        for key in reader.keys():  # noqa: SIM118 - the reader is not a mapping
            view = reader.get_slice(key)
            dtype = view.get_dtype()
            if dtype == "U16" and writer in (None, *_PADDLE_FORMATS):
                dtype = "BF16"
            read = partial(_read, file, key)
            tensors[key] = StoredTensor(dtype, tuple(view.get_shape()), read, read)
    return tensors, writer in _PADDLE_FORMATS


def _read(file: Path, key: str, window: Window | None = None) -> Array:
    # A file that stayed mapped would count against this process's memory as it is read.
    with _opened(file) as reader:
        values: Array = reader.get_slice(key)[window] if window else reader.get_tensor(key)
    return values


@contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, framework="numpy") as reader:
            yield reader
    except SafetensorError as error:
        raise MalformedError(error) from None
