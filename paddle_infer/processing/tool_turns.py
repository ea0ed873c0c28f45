"""Puts a conversation's tool calls and results into the shape that its template can write."""

import contextlib
import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.processing.call_formats import HERMES, CallFormat
from paddle_infer.processing.chat import Message
from paddle_infer.processing.messages import plain_data
from paddle_infer.processing.tools import Tool

RESULT_MARKERS = ("<tool_response>", "</tool_response>")

_INSTRUCTIONS = """\
You can call these tools:
<tools>
{tools}
</tools>

To call a tool, write its name and arguments as JSON, like this:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
Its result comes back in <tool_response> tags. If you need no tool, answer in plain text."""


def has_calls(messages: Sequence[Message]) -> bool:
    """Whether there is a call in OpenAI's shape. Calls in any other may be in their template's own."""
    lists = (message["tool_calls"] for message in messages if isinstance(message.get("tool_calls"), list | tuple))
    return any(isinstance(call, Mapping) and "function" in call for calls in lists for call in calls)


def for_tool_template(messages: Sequence[Message], format: CallFormat) -> list[Message]:
    """Calls get OpenAI's shape, but with their arguments as objects, which is what templates read."""

    def call_id(given: Any) -> Any:
        if not format.short_ids or re.fullmatch("[a-zA-Z0-9]{9}", str(given)):
            return given
        return hashlib.sha256(str(given).encode()).hexdigest()[:9]

    shaped: list[Message] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            calls = [call | {"id": call_id(call["id"])} for call in _calls(message, index)]
            message = {**message, "content": message.get("content", ""), "tool_calls": calls}
            if not calls:  # Some templates ask only whether the key is there.
                del message["tool_calls"]
        elif message["role"] == "tool":
            message = {**message, "tool_call_id": call_id(message.get("tool_call_id", ""))}
        shaped.append(message)
    return _one_call_per_turn(shaped) if format.one_per_turn else shaped


def _one_call_per_turn(messages: Sequence[Message]) -> list[Message]:
    """Such a template writes no ids, so each call is put right before its result."""
    turns: list[Message] = []
    position = 0
    while position < len(messages):
        message, start = messages[position], position + 1
        position = start
        if len(calls := message.get("tool_calls", ())) < 2:
            turns.append(message)
            continue
        while position < len(messages) and messages[position]["role"] == "tool":
            position += 1
        places = {str(call["id"]): index for index, call in enumerate(calls) if call["id"]}
        results: list[list[Message]] = [[] for _ in calls]
        for index, result in enumerate(messages[start:position]):
            results[places.get(str(result["tool_call_id"]), min(index, len(calls) - 1))].append(result)
        for index, call in enumerate(calls):
            turns.append({**message, "content": "" if index else message["content"], "tool_calls": [call]})
            turns += results[index]
    return turns


def for_plain_template(messages: Sequence[Message], tools: Sequence[Tool], has_system_role: bool) -> list[Message]:
    """Spells out the tools, calls and results as ordinary turns, in Hermes' format."""
    turns: list[Message] = []
    for are_results, group in itertools.groupby(enumerate(messages), lambda each: each[1]["role"] == "tool"):
        if are_results:
            opening, closing = RESULT_MARKERS
            results = [_joined([opening, message.get("content"), closing], "\n") for _, message in group]
            turns.append({"role": "user", "content": _joined(results, "\n")})
            continue
        for index, message in group:
            if message["role"] == "user" and index and messages[index - 1]["role"] == "tool":
                # Many templates refuse two turns of the user in a row.
                message = {**message, "content": _joined([turns.pop()["content"], message.get("content")], "\n\n")}
            turns.append(_with_calls_as_text(message, index) if "tool_calls" in message else message)
    if not tools:
        return turns
    instructions = _INSTRUCTIONS.format(tools="\n".join(_to_json(tool.definition["function"]) for tool in tools))
    first, *others = turns
    if first["role"] == "system":
        return [{**first, "content": _joined([first.get("content"), instructions], "\n\n")}, *others]
    if has_system_role:
        return [{"role": "system", "content": instructions}, *turns]
    return [{**first, "content": _joined([instructions, first.get("content")], "\n\n")}, *others]


def _with_calls_as_text(message: Message, index: int) -> Message:
    calls = [f"{HERMES.opening}\n{_to_json(call['function'])}\n{HERMES.closing}" for call in _calls(message, index)]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": _joined([message.get("content"), *calls], "\n")}


def _calls(message: Message, index: int) -> list[dict[str, Any]]:
    """Takes OpenAI's shape, and the flat one of `ToolCall`."""
    given, calls = message["tool_calls"], []
    for call in given if isinstance(given, list | tuple) else [None]:
        call = call if isinstance(call, Mapping) else {}
        function = call.get("function", call)
        if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
            raise RequestError(
                f"The tool_calls of message {index} must be a list such as "
                '[{"id": ..., "type": "function", "function": {"name": ..., "arguments": ...}}].'
            )
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            # A call that the model got wrong goes back as it was written, so that it can be told so.
            with contextlib.suppress(ValueError, RecursionError, RequestError):
                arguments = plain_data(json.loads(arguments))
        function = {"name": function["name"], "arguments": arguments}
        calls.append({"id": call.get("id") or "", "type": "function", "function": function})
    return calls


def _joined(contents: Sequence[Any], separator: str) -> Any:
    """Each content is a string, a list of parts, or None."""
    contents = [content for content in contents if content]
    if all(isinstance(content, str) for content in contents):
        return separator.join(contents)
    pieces = [piece for content in contents for piece in (separator, content)][1:]
    return [part for each in pieces for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
