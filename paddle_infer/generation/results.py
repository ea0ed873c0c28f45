"""What generation returns."""

from dataclasses import dataclass, field
from typing import Literal

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Result:
    """The continuation of one prompt. With `n` above 1 it is the first of its `candidates`."""

    text: str  # Without special tokens, and up to a stop string. Empty if the model has no tokenizer.
    token_ids: list[int]  # Including the token that stopped it.
    finish_reason: FinishReason
    prompt_tokens: int
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None  # For each token, the likeliest ids first.
    candidates: list["Result"] = field(default_factory=list)  # All `n` continuations, if `n` is above 1.


class Chunk(str):
    """A piece of streamed text. It is a string, and also says which tokens came since the last piece."""

    token_ids: list[int]
    result: Result | None  # On the last chunk.

    def __new__(cls, text: str, token_ids: list[int] | None = None, result: Result | None = None) -> "Chunk":
        chunk = super().__new__(cls, text)
        chunk.token_ids = token_ids or []
        chunk.result = result
        return chunk

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None
