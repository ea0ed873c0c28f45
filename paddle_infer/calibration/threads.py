"""Shares NumPy's work among threads in pieces of fixed sizes, so that the number of threads changes no bit."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from threadpoolctl import threadpool_limits

from paddle_infer.batch import Array

_PRODUCT_COLUMNS = 512


def pieces(total: int, size: int) -> list[slice]:
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]


class Threads:
    def __init__(self, pool: ThreadPoolExecutor) -> None:
        self._pool = pool

    def each(self, work: Callable[[slice], None], parts: list[slice]) -> None:
        list((map if len(parts) == 1 else self._pool.map)(work, parts))

    def add_product(self, sums: Array, left: Array, right: Array) -> None:
        def add(columns: slice) -> None:
            sums[:, columns] += left @ right[:, columns]

        self.each(add, pieces(sums.shape[1], _PRODUCT_COLUMNS))

    def project(self, rows: Array, matrix: Array) -> Array:
        """Multiplies by a matrix of [outputs, inputs]."""
        products = np.empty((len(rows), len(matrix)), np.float32)

        def multiply(part: slice) -> None:
            np.matmul(rows[part], matrix.T, out=products[part])

        self.each(multiply, pieces(len(rows), _PRODUCT_COLUMNS))
        return products


@contextmanager
def start_threads(count: int) -> Iterator[Threads]:
    """BLAS gets no threads of its own, as their number would decide the order of its sums."""
    with threadpool_limits(1, "blas"), ThreadPoolExecutor(count, "calibration") as pool:
        yield Threads(pool)
