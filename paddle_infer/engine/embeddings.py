"""What an embedder and a reranker give for each text."""

from dataclasses import dataclass

from paddle_infer.batch import Array
from paddle_infer.reprs import short_repr


@dataclass(frozen=True, eq=False)
class Embedding:
    vector: Array  # float32 [width]
    tokens: int  # That the model read, with the prompt and the special tokens.
    truncated: bool

    __repr__ = short_repr


@dataclass(frozen=True)
class Relevance:
    score: float
    tokens: int  # That the model read, of the query and the document together.
    truncated: bool
