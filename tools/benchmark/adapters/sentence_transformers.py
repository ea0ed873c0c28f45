"""sentence-transformers on PyTorch. It sorts the texts by length itself."""

from typing import Any

import numpy as np
import sentence_transformers
import torch

from . import BaseEmbedder


class Adapter(BaseEmbedder):
    def __init__(self, path: str, threads: int, dtype: str, group_size: int = 8) -> None:
        torch.set_num_threads(threads)
        self._group_size = group_size
        self._model = sentence_transformers.SentenceTransformer(path, device="cpu").to(getattr(torch, dtype))

    def embed(self, texts: list[str]) -> np.ndarray:
        return self._model.encode(texts, batch_size=self._group_size)

    def describe(self) -> dict[str, Any]:
        return {"version": sentence_transformers.__version__, "torch": torch.__version__}
