"""One module an engine, each with a class `Adapter`. Only a worker in that engine's environment loads it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

Tokens = list[int]


class BaseAdapter(ABC):
    """Built as `Adapter(model_path, threads, **contender.options)`."""

    def reserve(self, prompts: list[Tokens], new_tokens: int) -> None:
        """Untimed set-up for the next `generate`, for an engine that a server would size at start-up."""
        return

    @abstractmethod
    def generate(self, prompts: list[Tokens], new_tokens: int) -> list[Tokens]:
        """The greedy continuation of each prompt, with EOS ignored."""

    @abstractmethod
    def logits(self, tokens: Tokens) -> np.ndarray:
        """[positions, vocabulary]"""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The engine's version, and whatever else belongs in results.json."""
