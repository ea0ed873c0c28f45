"""What a response says, in one form for both endpoints, streamed or not."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

EVENT = b"data: "


@dataclass
class Choice:
    text: str = ""
    finish_reason: str | None = None
    logprobs: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Answer:
    choices: list[Choice]
    prompt_tokens: int
    new_tokens: int


def read_answer(status: int, body: bytes, streamed: bool) -> Answer:
    """Raises `ValueError` for an error, and for a stream that broke off."""
    if status != 200:
        raise ValueError(f"status {status}: {body[:300]!r}")
    parts = _events(body) if streamed else [json.loads(body)]
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    for part in parts:
        if "error" in part:
            raise ValueError(f"an error within the stream: {part['error']}")
        for piece in part["choices"]:
            _extend(choices[piece["index"]], piece)
    usage = parts[-1]["usage"]
    return Answer([choices[index] for index in range(len(choices))], usage["prompt_tokens"], usage["completion_tokens"])


def _events(body: bytes) -> list[dict[str, Any]]:
    events = [line.removeprefix(EVENT) for line in body.splitlines() if line.startswith(EVENT)]
    if events[-1:] != [b"[DONE]"]:
        raise ValueError(f"the stream ended with {body[-300:]!r}")
    return [json.loads(event) for event in events[:-1]]


def _extend(choice: Choice, piece: dict[str, Any]) -> None:
    message = piece.get("message") or piece.get("delta") or {}
    choice.text += piece.get("text") or message.get("content") or ""
    choice.finish_reason = piece.get("finish_reason") or choice.finish_reason
    scores = piece.get("logprobs") or {}
    choice.logprobs += scores.get("token_logprobs") or [token["logprob"] for token in scores.get("content") or ()]
