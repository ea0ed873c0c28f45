"""Reads safetensors, as Transformers and PaddleNLP write them."""

import json
from functools import partial
from math import prod
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open

from paddle_infer.batch import Array
from paddle_infer.checkpoint.stored import MalformedError, StoredTensor, Window, bits_type, read_range

_PADDLE_FORMATS = ("np", "pd", "paddle")  # PaddleNLP saves through NumPy.


def open_safetensors_file(file: Path) -> tuple[dict[str, StoredTensor], bool]:
    """Also tells whether the metadata says that Paddle wrote the file.

    The library only checks the file. Its reader parses the whole header each time that it is opened, and while it
    stays open, all that it has read counts against this process's memory.
    """
    try:
        with safe_open(file, framework="numpy") as reader:
            writer, keys = (reader.metadata() or {}).get("format"), reader.keys()
    except SafetensorError as error:
        raise MalformedError(error) from None
    with file.open("rb") as stream:
        header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
        origin = stream.tell()
    tensors = {}
    for key in keys:
        if not isinstance(header[key], dict):  # The library also takes the fields as a list.
            raise MalformedError("a tensor's description is not an object")
        dtype, shape = str(header[key]["dtype"]), tuple(header[key]["shape"])
        if dtype == "U16" and writer in (None, *_PADDLE_FORMATS):
            dtype = "BF16"
        read = partial(_read, file, origin + header[key]["data_offsets"][0], dtype, shape)
        tensors[key] = StoredTensor(dtype, shape, read, read)
    return tensors, writer in _PADDLE_FORMATS


def _read(file: Path, start: int, dtype: str, shape: tuple[int, ...], window: Window | None = None) -> Array:
    bits = bits_type(dtype, big_endian=False)
    if not window:
        return read_range(file, start, prod(shape) * bits.itemsize).view(bits).reshape(shape)
    try:
        return np.array(np.memmap(file, bits, "r", start, shape)[window])
    except ValueError:
        raise MalformedError("it ends inside a tensor") from None
