"""ONNX Runtime, on a BERT."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from .padded import PaddedEmbedder


class Adapter(PaddedEmbedder):
    def __init__(self, path: str, threads: int, group_size: int = 4, streams: int | None = None) -> None:
        streams = streams or threads
        super().__init__(path, group_size, streams)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads // streams
        self._session = onnxruntime.InferenceSession(Path(path, "model.onnx"), options, ["CPUExecutionProvider"])

    def hidden_states(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        return self._session.run(["last_hidden_state"], inputs)[0]

    def describe(self) -> dict[str, Any]:
        return {"version": onnxruntime.__version__}
