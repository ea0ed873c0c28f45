"""OpenVINO's runtime, on a BERT."""

import threading
from pathlib import Path
from typing import Any

import numpy as np
import openvino

from .padded import PaddedEmbedder


class Adapter(PaddedEmbedder):
    def __init__(
        self, path: str, threads: int, group_size: int = 8, streams: int | None = None, **properties: str
    ) -> None:
        streams = streams or threads
        super().__init__(path, group_size, streams)
        settings = {"INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": str(streams), **properties}
        self._model = openvino.Core().compile_model(Path(path, "openvino_model.xml"), "CPU", settings)
        self._stream = threading.local()

    def hidden_states(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        if not hasattr(self._stream, "request"):
            self._stream.request = self._model.create_infer_request()
        return self._stream.request.infer(inputs, share_inputs=True, share_outputs=True)["last_hidden_state"]

    def describe(self) -> dict[str, Any]:
        floats = self._model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        return {"version": openvino.__version__.split("-")[0], "products": floats}
