"""Fills in the reasoning and the tool calls of a chat's results, and of its stream."""

import json
from dataclasses import replace
from typing import Any, NoReturn

from paddle_infer.generation.results import Chunk, Result, ToolCall
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.reply_parser import ReplyParser


def parsed_result(result: Result, reply: ReplyFormat | None) -> Result:
    """A call that is cut off, or whose arguments are no JSON object, stays in the text, at its end."""
    if reply is None:
        return result
    if result.candidates:
        candidates = [parsed_result(candidate, reply) for candidate in result.candidates]
        return replace(candidates[0], candidates=candidates)
    parser = ReplyParser(reply)
    whole = parser.feed(result.text, final=True)
    text, calls = whole.text, []
    for call in parser.calls:
        if (arguments := _json_object(call.arguments)) is None:
            text += call.source
        else:
            calls.append(ToolCall(call.id, call.name, arguments))
    reason = parser.finish_reason(result.finish_reason) if calls else result.finish_reason
    return replace(result, text=text, finish_reason=reason, tool_calls=calls, reasoning=whole.reasoning or None)


class ChunkParser:
    """Keeps reasoning and calls out of a stream's text, so that its chunks join to the result's text."""

    def __init__(self, reply: ReplyFormat | None) -> None:
        self._reply, self._parser = reply, ReplyParser(reply)
        self._characters = 0

    def parsed(self, chunk: Chunk) -> Chunk:
        if self._reply is None:
            return chunk
        delta = self._parser.feed(chunk.text, final=chunk.result is not None)
        result = chunk.result and parsed_result(chunk.result, self._reply)
        text = result.text[self._characters :] if result else delta.text
        self._characters += len(text)
        return Chunk(text, chunk.token_ids, result, delta.reasoning)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = json.loads(text, parse_constant=_refuse_constant)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not JSON")
