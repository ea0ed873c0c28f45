"""What generation returns."""

from dataclasses import dataclass, field
from typing import Any, Literal

from paddle_infer.reprs import short_repr

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    """A call that the model asks for. The message with its result gives `id` as its `tool_call_id`."""

    id: str = field(compare=False)
    name: str
    arguments: dict[str, Any]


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
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None  # What a chat's answer had inside <think>, which `text` leaves out.

    __repr__ = short_repr

    @property
    def message(self) -> dict[str, Any]:
        """This answer as the assistant's message, to append to the conversation."""
        calls = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in self.tool_calls
        ]
        optional = {"reasoning_content": self.reasoning, "tool_calls": calls}
        return {"role": "assistant", "content": self.text} | {key: value for key, value in optional.items() if value}


class Chunk(str):
    """A piece of streamed text. It is a string, and also says which tokens came since the last piece."""

    token_ids: list[int]
    result: Result | None  # On the last chunk.
    reasoning: str  # The piece of a chat's reasoning that came since the last chunk.

    def __new__(
        cls, text: str, token_ids: list[int] | None = None, result: Result | None = None, reasoning: str = ""
    ) -> "Chunk":
        chunk = super().__new__(cls, text)
        chunk.token_ids = token_ids or []
        chunk.result = result
        chunk.reasoning = reasoning
        return chunk

    @property
    def text(self) -> str:
        return str(self)

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.result.finish_reason if self.result else None
