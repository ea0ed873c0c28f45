"""Writes the grammar that holds a model to its tools, in the format of its own calls."""

import json
import re
from dataclasses import replace
from typing import Any

from paddle_infer.generation.grammars.schemas import enforceable_schema
from paddle_infer.generation.grammars.sources import lark_grammar
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.processing.call_formats import CALL_ID, PYTHON_TAG
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.tools import Tool

_ID_KEY, _ID = '"id"', "[a-zA-Z0-9]{9}"


def with_tool_grammar(params: SamplingParams, reply: ReplyFormat | None) -> SamplingParams:
    """The parameters with a grammar for the reply's calls, if it needs one.

    A constraint that they already have then describes the answer of a model that calls nothing.
    """
    if reply is None or not reply.choice.callable_tools:
        return params
    choice, constraints = reply.choice, constraint_names(params)
    if not (choice.required or constraints or not choice.parallel or any(t.strict for t in choice.callable_tools)):
        return params
    if choice.required:
        start = [f"start: {_opening(reply)} calls"]
    elif answer := lark_grammar(params):
        start = [f"start: {_opening(reply)} calls | answer", f"answer: %lark {{\n{answer}\n}}"]
    else:
        start = _text_or_calls(reply)
    changes: dict[str, Any] = dict.fromkeys(constraints) | {"grammar": "\n".join(start + _call_rules(reply))}
    return replace(params, **changes)


def _text_or_calls(reply: ReplyFormat) -> list[str]:
    opening = reply.calls.opening
    if not opening:
        return [f"start: TEXT? | {_opening(reply)} calls", r"TEXT: /\s*[^{\s](?s:.*)/"]
    up_to_opening = f"(?s:.*){re.escape(opening)}"
    text = f"TEXT: /(?s:.+)/ & ~/{up_to_opening}(?s:.*)/"
    if opening in reply.special_markers:
        return [f"start: TEXT? ({_opening(reply)} calls)?", text]
    return ["start: TEXT? | opened calls", f"opened[lazy]: /{up_to_opening}/", text]


def _call_rules(reply: ReplyFormat) -> list[str]:
    """The rule `calls` is all that follows the first opening."""
    format, choice = reply.calls, reply.choice
    padding = _literal(format.padding)
    if format.listed:
        more = '(", " call)*' if choice.parallel else ""
        calls = f'" "? "[" call {more} "]"'
    else:
        one = f"{padding} call {padding} {_marker(format.closing, reply)}"
        more = f"({padding} {_opening(reply)} {one})*" if choice.parallel and not format.one_per_turn else ""
        calls = f"{one} {more}"
    alternatives, rules = [], []
    for index, tool in enumerate(choice.callable_tools):
        alternatives.append(_call(tool.name, f"arguments_{index}", reply))
        schema = {"type": "object", **(tool.parameters if choice.required or tool.strict else {})}
        rules.append(f"arguments_{index}: %json {enforceable_schema(schema, name=_subject(tool))}")
    return [f"calls: {calls}", f"call: {' | '.join(alternatives)}", *rules]


def _call(name: str, arguments: str, reply: ReplyFormat) -> str:
    format = reply.calls
    if format.after_name is not None:
        markers = (_marker(each, reply) + (f" /{_ID}/" if each == CALL_ID else "") for each in format.after_name)
        return f"{_literal(name)} {' '.join(markers)} {arguments}"
    # Cut where JSON's own lexemes end: the lexer never goes back, and an answer in JSON may begin in the same way.
    head = ("{", '"name"', ": ", f'"{name}"', ", ", f'"{format.arguments_key}"', ": ")
    call_id = f'(", " {_literal(_ID_KEY)} ": " /"{_ID}"/)?' if format.listed else ""  # Mistral's models may add one.
    return f'{" ".join(map(_literal, head))} {arguments} {call_id} "}}"'


def _subject(tool: Tool) -> str:
    return f"tools[{tool.name!r}].parameters"


def _opening(reply: ReplyFormat) -> str:
    if not reply.calls.opening and PYTHON_TAG in reply.special_markers:
        return f"{_marker(PYTHON_TAG, reply)}?"
    return _marker(reply.calls.opening, reply)


def _marker(text: str, reply: ReplyFormat) -> str:
    return f"<[{reply.special_markers[text]}]>" if text in reply.special_markers else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
