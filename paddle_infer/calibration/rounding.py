"""Rounds a matrix a column at a time, and lets the columns still to come make up for each error.

This is GPTQ's method in the form that needs no inverse. With the Hessian `L @ L.T`, errors cost `|errors @ L|²`,
and column j of that product depends only on columns j and later. So the last column is rounded first.
"""

import numpy as np

from paddle_infer.batch import Array
from paddle_infer.calibration.scales import HIGHEST_LEVEL, LOWEST_LEVEL, fit_scales, inverse
from paddle_infer.calibration.statistics import InputStatistics
from paddle_infer.calibration.threads import Threads, pieces
from paddle_infer.quantization import GROUP, QuantizedMatrix

_COLUMNS_ONE_BY_ONE = 16
_TRANSPOSED_ROWS = 64


def round_matrix(matrix: Array, statistics: InputStatistics, with_offsets: bool, threads: Threads) -> QuantizedMatrix:
    """Takes float32 [outputs, inputs]."""
    columns = _transposed(matrix)
    scales, offsets = fit_scales(columns, statistics.importance, with_offsets, threads)
    columns = columns[statistics.order]
    rounding = _Rounding(columns, statistics, scales, offsets, threads)
    rounding.round(0, len(columns))
    levels = _transposed(rounding.levels)
    return QuantizedMatrix(levels, _transposed(scales), _transposed(offsets) if with_offsets else None)


def _transposed(matrix: Array) -> Array:
    """In strips, as NumPy's own copy misses the cache at every value."""
    result = np.empty(matrix.shape[::-1], matrix.dtype)
    for rows in pieces(len(matrix), _TRANSPOSED_ROWS):
        result[:, rows] = matrix[rows].T
    return result


class _Rounding:
    def __init__(
        self, columns: Array, statistics: InputStatistics, scales: Array, offsets: Array, threads: Threads
    ) -> None:
        """`columns` are in the statistics' order, and are overwritten. `levels` are in the matrix's."""
        self.levels = np.empty(columns.shape, np.int8)
        self._errors, self._targets = columns, columns.copy()
        self._order, self._factor, self._threads = statistics.order, statistics.factor, threads
        self._scales, self._offsets = scales.astype(np.float32), offsets.astype(np.float32)
        self._inverse_scales = inverse(self._scales)

    def round(self, start: int, stop: int) -> None:
        """The errors of all later columns are in these columns' targets already."""
        if stop - start <= _COLUMNS_ONE_BY_ONE:
            for column in reversed(range(start, stop)):
                self._round_column(column, slice(column + 1, stop))
            return
        middle = (start + stop) // 2
        first, second = slice(start, middle), slice(middle, stop)
        self.round(middle, stop)
        self._threads.add_product(self._targets[first], self._factor[second, first].T, self._errors[second])
        self.round(start, middle)

    def _round_column(self, column: int, later: slice) -> None:
        index = self._order[column]
        group = index // GROUP
        target = self._targets[column] + self._factor[later, column] @ self._errors[later] - self._offsets[group]
        self.levels[index] = levels = np.rint((target * self._inverse_scales[group]).clip(LOWEST_LEVEL, HIGHEST_LEVEL))
        self._errors[column] -= levels * self._scales[group] + self._offsets[group]
