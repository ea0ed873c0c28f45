"""The matrices that calibration has rounded. They wait in files, from which each load, or each rank, takes its own."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from paddle_infer.checkpoint.remap import Share, take_share
from paddle_infer.quantization import QuantizedMatrix, Values


@dataclass(frozen=True)
class CalibratedMatrices:
    folder: Path
    name: str  # Of the calibration, for the model's card.

    def __contains__(self, target: str) -> bool:
        return self._path(target, 0).exists()

    def write(self, target: str, layer: int, matrix: QuantizedMatrix) -> None:
        offsets = [] if matrix.offsets is None else [matrix.offsets]
        np.savez(self._path(target, layer), matrix.levels, matrix.scales, *offsets)

    def read(self, target: str, layer: int, share: Share | None = None) -> Values:
        with np.load(self._path(target, layer)) as arrays:
            matrix = QuantizedMatrix(*arrays.values())
        return take_share(matrix, share) if share else matrix

    def _path(self, target: str, layer: int) -> Path:
        return self.folder / f"{target}.{layer}.npz"
