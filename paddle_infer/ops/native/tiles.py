"""The packed layout of custom_ops/core/layout.h: its sizes, and levels laid out in it."""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.quantization import CODINGS, GROUP, MatrixFormat, QuantizedMatrix, group_count, in_groups

_PANEL = 32


def packed_shape(matrix_format: MatrixFormat, rows: int, inputs: int, gated: bool) -> tuple[int, int]:
    """The number of panels, and the bytes of each. The ops refuse any other shape."""
    halves, groups = 2 if gated else 1, group_count(inputs)
    if coding := CODINGS.get(matrix_format):
        scale_bytes = 2 * groups * (1 + coding.has_offsets) if coding.grouped else 4
        row_bytes = groups * GROUP * coding.bits // 8 + scale_bytes
    else:
        row_bytes = groups * GROUP * (4 if matrix_format == "float32" else 2)
    return halves * -(-rows // halves // _PANEL), _PANEL * row_bytes


def lay_out(matrix: QuantizedMatrix, gated: bool, panels: Array) -> None:
    """Fills `panels`, which is uint8 in the matrix's packed shape."""
    halves = 2 if gated else 1
    outputs = matrix.shape[0] // halves
    for index, panel in enumerate(panels):
        strip, half = divmod(index, halves)
        rows = slice(half * outputs + strip * _PANEL, half * outputs + min(outputs, (strip + 1) * _PANEL))
        # Flipping the top bit of a level adds half of its range.
        stored = in_groups(_padded(matrix.levels[rows])).view(np.uint8) ^ (1 << matrix.bits - 1)
        quads: Array = stored.view(np.uint32)
        if matrix.bits == 4:
            quads &= 0x0F0F0F0F
            quads = quads[..., :4] | quads[..., 4:] << 4
        tiles = _as_bytes(quads.transpose(1, 2, 0))
        factors = [_padded(values[rows]) for values in (matrix.scales, matrix.offsets) if values is not None]
        if matrix.coding.grouped:
            panel[:] = np.concatenate([tiles, *(_as_bytes(values.T) for values in factors)], 1).ravel()
        else:
            panel[:] = np.concatenate([tiles.ravel(), factors[0].view(np.uint8)])


def _padded(rows: Array) -> Array:
    panel = np.zeros((_PANEL, *rows.shape[1:]), rows.dtype)
    panel[: len(rows)] = rows
    return panel


def _as_bytes(by_group: Array) -> Array:
    return np.ascontiguousarray(by_group).reshape(len(by_group), -1).view(np.uint8)
