"""The tokens of all labels as a prefix tree, which turns their log-probabilities into the labels' probabilities."""

import math
from collections.abc import Iterable, Sequence

from paddle_infer.errors import RequestError
from paddle_infer.generation.labels import Classification

ROOT = 0


class LabelTree:
    """A node is a number, and stands for the tokens on the path to it. A label may have several spellings."""

    def __init__(self, spellings: Iterable[tuple[str, Sequence[int]]]) -> None:
        self.children: list[dict[int, int]] = [{}]  # For each node, by token. A child's number is above its parent's.
        self.depth = 0
        self._label_at: dict[int, str] = {}
        for label, token_ids in spellings:
            self._add(label, token_ids)
        self._labels = list(dict.fromkeys(self._label_at.values()))
        self._shorter = self._shorter_spellings()

    def branches(self, node: int) -> list[tuple[int, int]]:
        """The token and node of each child that a label goes on from. Only those tokens are fed to the model."""
        return [(token, child) for token, child in self.children[node].items() if self.children[child]]

    def classification(self, logprobs: Sequence[float], prompt_tokens: int) -> Classification:
        """Takes the log-probability of each node's path. An answer counts for the longest label that it starts with."""
        best = max(logprobs[node] for node in self._label_at)
        starting_with = {node: math.exp(logprobs[node] - best) for node in self._label_at}
        own = dict(starting_with)
        for node, shorter in self._shorter.items():
            own[shorter] -= starting_with[node]
        weights = dict.fromkeys(self._labels, 0.0)
        for node, label in self._label_at.items():
            weights[label] += max(own[node], 0.0)  # Rounding can take a difference below zero.
        total = math.fsum(weights.values())
        return Classification(
            label=max(weights, key=weights.__getitem__),
            probabilities={label: weight / total for label, weight in weights.items()},
            coverage=min(total * math.exp(best), 1.0),
            prompt_tokens=prompt_tokens,
        )

    def _add(self, label: str, token_ids: Sequence[int]) -> None:
        node = ROOT
        for token in token_ids:
            node = self.children[node].setdefault(token, len(self.children))
            if node == len(self.children):
                self.children.append({})
        if (other := self._label_at.setdefault(node, label)) != label:
            raise RequestError(
                f"The labels {other!r} and {label!r} have the same tokens, so the model cannot tell them apart. "
                "Reword one of them."
            )
        self.depth = max(self.depth, len(token_ids))

    def _shorter_spellings(self) -> dict[int, int]:
        """For each spelling that starts with others, the longest of those."""
        above: dict[int, int] = {}
        for node, children in enumerate(self.children):
            if (nearest := node if node in self._label_at else above.get(node)) is not None:
                above.update(dict.fromkeys(children.values(), nearest))
        return {node: above[node] for node in self._label_at if node in above}
