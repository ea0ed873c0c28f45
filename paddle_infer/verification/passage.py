"""The tokens that a model is checked and measured on."""

from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from paddle_infer.errors import CheckpointError, RequestError
from paddle_infer.files import read_prose
from paddle_infer.processing.tokenizer import Tokenizer

_LONGEST_WINDOW = 1024
_CHARACTERS_PER_TOKEN = 64  # Far above any tokenizer's mean: it only bounds how much of a large file is read.


def built_in_prose() -> str:
    """Model-written for this project, and so in no model's training data."""
    return files("paddle_infer.verification").joinpath("prose.txt").read_text("utf-8")


@dataclass(frozen=True)
class Passage:
    token_ids: list[int]
    description: str
    is_text: bool = True
    bos: int | None = None
    eos: int | None = None  # If the tokenizer ends every text with it.

    def windows(self, context_length: int) -> list[list[int]]:
        """Each is read on its own, after BOS if there is one. Every token but the first is predicted once."""
        size, ids = max(2, min(context_length, _LONGEST_WINDOW)), self.token_ids
        return [
            [ids[start] if self.bos is None else self.bos, *ids[start + 1 : start + size]]
            for start in range(0, len(ids) - 1, size - 1)
        ]

    def pieces(self, tokens: int) -> list[list[int]]:
        """The passage in parts of this many tokens, without BOS and EOS."""
        ids = [token for token in self.token_ids if token not in (self.bos, self.eos)] or self.token_ids
        return [ids[start : start + tokens] for start in range(0, len(ids), tokens)]

    def enclosed(self, *segments: list[int]) -> list[int]:
        """As the tokenizer gives a whole text, or a pair of them."""
        ids = [self.bos, *(token for segment in segments for token in (*segment, self.eos))]
        return [token for token in ids if token is not None]


@dataclass(frozen=True)
class Text:
    name: str
    content: str
    is_whole: bool = True

    def tokenize(self, tokenizer: Tokenizer, most_tokens: int) -> Passage:
        ids = tokenizer.encode(self.content)
        if len(ids) < 2:
            raise RequestError(f"{self.name} has fewer than 2 tokens, so there is nothing to predict. Give more text.")
        description = f"the {len(ids):,} tokens of {self.name}"
        if len(ids) > most_tokens or not self.is_whole:
            description = f"the first {min(len(ids), most_tokens):,} tokens of {self.name} (--tokens sets how many)"
        bos = ids[0] if tokenizer.encode("")[:1] == ids[:1] else None
        eos = ids[-1] if tokenizer.encode("")[-1:] == ids[-1:] else None
        return Passage(ids[:most_tokens], description, bos=bos, eos=eos)


def read_text(path: Path | None, most_tokens: int) -> Text:
    if path is None:
        return Text("the built-in prose", built_in_prose())
    return Text(str(path), *read_prose(path, most_tokens * _CHARACTERS_PER_TOKEN, "Check the --text path."))


def fit_to_vocabulary(passage: Passage | None, vocab_size: int, most_tokens: int) -> Passage:
    """Random ids stand in where there is no tokenizer."""
    if passage is None:
        ids = np.random.default_rng(0).integers(vocab_size, size=most_tokens).tolist()
        return Passage(ids, f"{most_tokens:,} random token ids", is_text=False)
    if max(passage.token_ids) >= vocab_size:
        raise CheckpointError(
            f"The tokenizer gives the id {max(passage.token_ids)}, but the model has only {vocab_size} tokens. "
            "Use the tokenizer that belongs to the model."
        )
    return passage
