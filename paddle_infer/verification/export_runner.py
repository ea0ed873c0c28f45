"""Runs an export that is dropped straight after its last step."""

from collections.abc import Sequence
from pathlib import Path

from paddle import Tensor

from paddle_infer.batch import Step
from paddle_infer.runtime.predictor import PredictorRunner


class ExportRunner(PredictorRunner):
    """Keeps its inputs until its predictors are gone.

    Paddle lets go of inputs on a thread of its own, which needs the GIL if it is the last to hold a NumPy array. A
    predictor's destructor waits for that thread while it holds the GIL, so the two would wait for each other.
    """

    def __init__(self, folder: Path, threads: int, weights: str = "auto", backend: str = "auto") -> None:
        self._inputs: list[Tensor] = []
        super().__init__(folder, threads, weights, backend)

    def _forward(self, step: Step[Tensor], cache: Tensor, *memory: Tensor) -> Tensor:
        self._inputs += [*step, cache, *memory]
        return super()._forward(step, cache, *memory)

    def _encode(self, pixels: Tensor) -> Sequence[Tensor]:
        self._inputs.append(pixels)
        return super()._encode(pixels)

    def __del__(self) -> None:
        for name in ("_predictor", "_image_predictor"):
            vars(self).pop(name, None)
