"""The outputs of `embed`: vectors as lists of numbers, or as the rows of a .npy file."""

import base64
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from paddle_infer.errors import RequestError
from paddle_infer.jobs import exact_json
from paddle_infer.jobs.outputs.destinations import is_stream
from paddle_infer.jobs.outputs.layout import Layout, Records
from paddle_infer.jobs.outputs.result_files import Record

VECTOR_FIELD = "embedding"

_DTYPE = "<f4"


def stored_vector(vector: NDArray[np.float32]) -> str:
    """As NAME.partial holds it. Printing and parsing its numbers would take a good part of a small model's time."""
    return base64.b64encode(vector.astype(_DTYPE).tobytes()).decode()


def is_npy(output: Path | None) -> bool:
    return output is not None and output.suffix.lower() == ".npy"


def check_vector_output(output: Path | None) -> None:
    if output and output.suffix.lower() == ".npz":
        raise RequestError(f"--output writes JSON Lines or .npy, but not .npz. Name it {output.with_suffix('.npy')}.")
    if output and is_npy(output) and is_stream(output):
        raise RequestError(f"{output} is a pipe or a device, but a .npy is written whole at the end. Name a file.")


class VectorLayout(Layout):
    def shown(self, record: Record) -> Record:
        if "error" in record:
            return record
        values = _vector(record).tolist()
        numbers = ", ".join(["%.9g"] * len(values)) % tuple(values)  # Nine digits give back the same float32.
        return record | {VECTOR_FIELD: exact_json.Number(f"[{numbers}]")}

    def write(self, output: Path, file: TextIO, records: Records, count: int) -> None:
        """A row that failed is NaN in a .npy, so that those after it keep their places."""
        if not is_npy(output):
            super().write(output, file, records, count)
            return
        width = next(len(_vector(record)) for record in records() if "error" not in record)
        failed = np.full(width, np.nan, _DTYPE)
        header = {"descr": _DTYPE, "fortran_order": False, "shape": (count, width)}
        np.lib.format.write_array_header_1_0(file.buffer, header)
        for record in records():
            file.buffer.write((failed if "error" in record else _vector(record, width)).data)

    def for_table(self, output: Path | None, records: Records) -> Iterator[Record]:
        """Beside a .npy, the table has each vector's index in it."""
        if not is_npy(output):
            return super().for_table(output, records)
        return (each if "error" in each else each | {VECTOR_FIELD: index} for index, each in enumerate(records()))


def _vector(record: Record, width: int | None = None) -> NDArray[np.float32]:
    try:
        return np.frombuffer(base64.b64decode(record[VECTOR_FIELD], validate=True), _DTYPE).reshape(width or -1)
    except (ValueError, TypeError):
        raise RequestError("A vector in the output's .partial file is damaged. Delete it to start again.") from None
