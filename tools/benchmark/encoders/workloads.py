"""The two workloads: what a worker is asked, and how its answer is held to the reference's."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..adapters import Tokens
from ..contenders import Contender
from ..models import download
from ..race import shared_start
from ..texts import load_tokenizer, split_paragraphs, summary_prompts
from ..worker import Worker
from .contenders import EMBEDDERS, SUMMARIZERS

NEW_TOKENS = 48
T5_EOS = 1


class Workload(ABC):
    name: str  # of the model's folder in the cache
    hub_name: str
    contenders: Mapping[str, Sequence[Contender]]
    unit: str
    quality_headings: tuple[str, ...]
    lengths: list[int]  # of the inputs, in tokens

    @property
    def inputs(self) -> int:
        return len(self.lengths)

    def checkpoint(self) -> Path:
        return download(self.hub_name)

    def describe(self) -> str:
        lengths = self.lengths
        return (
            f"`{self.hub_name}`: {len(lengths)} texts of {min(lengths)} to {max(lengths)} tokens, "
            f"{sum(lengths):,} in all."
        )

    @abstractmethod
    def run(self, worker: Worker) -> tuple[float, Any]:
        """The seconds, and the outputs."""

    def warm_up(self, worker: Worker) -> None:
        """On the same texts, as some peers compile kernels for each shape."""
        self.run(worker)

    @staticmethod
    @abstractmethod
    def quality_cells(outputs: Any, reference: Any) -> list[str]: ...


class Summaries(Workload):
    name = "flan-t5-small"
    hub_name = "google/flan-t5-small"
    contenders = SUMMARIZERS
    unit = "Summaries/s"
    quality_headings = ("Same summaries", "Tokens before a difference")

    def __init__(self) -> None:
        self.prompts = summary_prompts(load_tokenizer(self.checkpoint()))
        self.lengths = [len(prompt) for prompt in self.prompts]

    def run(self, worker: Worker) -> tuple[float, list[Tokens]]:
        return worker.call("time_and_keep_generation", prompts=self.prompts, new_tokens=NEW_TOKENS)

    def warm_up(self, worker: Worker) -> None:
        worker.call("time_generation", prompts=self.prompts, new_tokens=2)

    @staticmethod
    def quality_cells(outputs: list[Tokens], reference: list[Tokens]) -> list[str]:
        """What follows the reference's EOS is timed, but is no part of its summary."""
        summaries = [tokens[: tokens.index(T5_EOS) + 1] if T5_EOS in tokens else tokens for tokens in reference]
        shared = np.array([shared_start(*pair) for pair in zip(outputs, summaries, strict=True)])
        lengths = np.array([len(summary) for summary in summaries])
        return [f"{(shared == lengths).sum()} of {len(lengths)}", f"{shared.sum() / lengths.sum():.0%}"]


class Embeddings(Workload):
    name = "all-minilm-l6-v2"
    hub_name = "sentence-transformers/all-MiniLM-L6-v2"
    contenders = EMBEDDERS
    unit = "Texts/s"
    quality_headings = ("Mean cosine", "Least cosine")

    def __init__(self) -> None:
        tokenizer = load_tokenizer(self.checkpoint())
        self.texts, _ = split_paragraphs(tokenizer)
        self.lengths = [len(tokenizer.encode(text)) for text in self.texts]

    def run(self, worker: Worker) -> tuple[float, list[list[float]]]:
        return worker.call("time_embedding", texts=self.texts)

    @staticmethod
    def quality_cells(outputs: list[list[float]], reference: list[list[float]]) -> list[str]:
        actual, expected = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (outputs, reference))
        cosines = (actual * expected).sum(axis=1)
        return [f"{cosines.mean():.4f}", f"{cosines.min():.4f}"]
