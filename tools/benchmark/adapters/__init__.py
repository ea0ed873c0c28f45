"""One module an engine, each with a class `Adapter`. Only a worker in that engine's environment loads it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

Tokens = list[int]


class Described(ABC):
    """Built as `Adapter(model_path, threads, **contender.options)`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The engine's version, and whatever else belongs in the report."""


class BaseEmbedder(Described):
    @abstractmethod
    def embed(self, texts: list[str]) -> np.ndarray:
        """[texts, width], in the order of the texts."""


class BaseReader(Described):
    @abstractmethod
    def read(self, image: str, new_tokens: int) -> tuple[int, Tokens]:
        """The length of the prompt for an image file, and its greedy continuation, with EOS ignored."""


class BaseGenerator(Described):
    def reserve(self, prompts: list[Tokens], new_tokens: int) -> None:
        """Untimed set-up for the next `generate`, for an engine that a server would size at start-up."""
        return

    @abstractmethod
    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        """The greedy continuation of each prompt, with EOS ignored."""


class BaseAdapter(BaseGenerator):
    @abstractmethod
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[positions, vocabulary]"""
