"""Writes a model's reply as OpenAI's assistant message: whole, or as the deltas of a stream."""

from typing import Any

from paddle_infer.processing.reply_parser import CallDelta, Delta

Json = dict[str, Any]


def whole_message(reply: Delta) -> Json:
    """A message that only calls tools has no content."""
    content = reply.text or (None if reply.calls else "")
    message: Json = {"role": "assistant", "content": content, "refusal": None}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in reply.calls]
    return message


def stream_deltas(new: Delta) -> list[Json]:
    """One delta for each part of what is new, since many clients read only one part of a delta, and only one call."""
    deltas: list[Json] = [{"reasoning_content": new.reasoning}] if new.reasoning else []
    if new.text:
        deltas.append({"content": new.text})
    return deltas + [{"tool_calls": [{"index": call.index, **piece}]} for call in new.calls for piece in _pieces(call)]


def _pieces(call: CallDelta) -> list[Json]:
    """A call opens with its id and name and empty arguments. Its later pieces have only arguments."""
    opening = [] if call.name is None else [_call(call.id, call.name, "")]
    return [*opening, {"function": {"arguments": call.arguments}}] if call.arguments else opening


def _call(call_id: str | None, name: str | None, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
