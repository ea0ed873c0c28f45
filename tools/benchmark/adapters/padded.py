"""What sentence-transformers does around a BERT, for a runtime that only runs its graph."""

from abc import abstractmethod
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from ..texts import load_tokenizer
from . import BaseEmbedder, Tokens


class PaddedEmbedder(BaseEmbedder):
    """Sorts by the count of tokens, pads each group to its longest, then takes the mean and normalises it."""

    def __init__(self, path: str, group_size: int, streams: int) -> None:
        self._tokenizer = load_tokenizer(path)
        self._group_size = group_size
        self._streams = ThreadPoolExecutor(streams)

    @abstractmethod
    def hidden_states(self, inputs: dict[str, np.ndarray]) -> np.ndarray:
        """[texts, positions, width]. Each stream calls it from a thread of its own."""

    def embed(self, texts: list[str]) -> np.ndarray:
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(each) for each in tokens])
        groups = np.split(order, range(self._group_size, len(order), self._group_size))
        vectors = self._streams.map(self._embed_group, ([tokens[index] for index in group] for group in groups))
        return np.concatenate(list(vectors))[np.argsort(order)]

    def _embed_group(self, group: list[Tokens]) -> np.ndarray:
        inputs = padded_inputs(group)
        sums = (inputs["attention_mask"][:, None].astype(np.float32) @ self.hidden_states(inputs))[:, 0]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def padded_inputs(group: list[Tokens]) -> dict[str, np.ndarray]:
    lengths = np.array([len(tokens) for tokens in group])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(group)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64), "token_type_ids": np.zeros_like(ids)}
