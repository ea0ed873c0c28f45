"""Writes the grammar that holds a model to its tools, in the format of its own calls."""

import functools
import json
import re
from dataclasses import replace
from typing import Any

from paddle_infer.errors import RequestError
from paddle_infer.generation.constraint_values import MAX_GRAMMAR_CHARACTERS
from paddle_infer.generation.grammars.compiler import check_grammar
from paddle_infer.generation.grammars.schemas import enforceable_schema
from paddle_infer.generation.grammars.sources import lark_grammar
from paddle_infer.generation.params import SamplingParams, constraint_names
from paddle_infer.processing.call_formats import CALL_ID, PYTHON_TAG
from paddle_infer.processing.replies import ReplyFormat
from paddle_infer.processing.tools import Tool

_ID_KEY, _ID = '"id"', "[a-zA-Z0-9]{9}"
_Schema = tuple[str, dict[str, Any]]  # What a refusal calls it, and the schema.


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
    schemas = [_arguments_schema(tool, choice.required) for tool in choice.callable_tools]
    rules = tuple(
        f"arguments_{index}: %json {enforceable_schema(schema, subject)}"
        for index, (subject, schema) in enumerate(schemas)
    )
    grammar = "\n".join([*start, *_call_rules(reply), *rules])
    if len(grammar) > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(
            f"tools make a grammar of {len(grammar):,} characters, but the limit is {MAX_GRAMMAR_CHARACTERS:,}. "
            "Offer fewer, or make their parameters smaller."
        )
    # Each part is tried apart, since a refusal of the whole would speak of a grammar that the user never wrote.
    if constraints and not choice.required:
        _check(constraints[0], getattr(params, constraints[0]))
    _check_arguments(rules, schemas)
    changes: dict[str, Any] = dict.fromkeys(constraints) | {"grammar": grammar}
    return replace(params, **changes)


def _arguments_schema(tool: Tool, required: bool) -> _Schema:
    schema = {"type": "object", **(tool.parameters if required or tool.strict else {})}
    return f"tools[{tool.name!r}].parameters", schema


def _check_arguments(rules: tuple[str, ...], schemas: list[_Schema]) -> None:
    start = f"start: {' | '.join(f'arguments_{index}' for index in range(len(rules)))}"
    try:
        _check("grammar", "\n".join([*rules, start]))
    except RequestError as error:
        line = re.search(r"enforced: (?:at )?(\d+)\(", str(error))
        if line and int(line[1]) <= len(schemas):
            subject, schema = schemas[int(line[1]) - 1]
            _check("json_schema", json.dumps(schema), subject)
        raise RequestError(str(error).replace("grammar", "tools", 1)) from None


@functools.lru_cache(maxsize=32)
def _check(name: str, value: Any, subject: str | None = None) -> None:
    try:
        check_grammar(SamplingParams(**{name: value}))
    except RequestError as error:
        raise RequestError(str(error).replace(name, subject or name, 1)) from None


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
    alternatives = (_call(tool.name, f"arguments_{index}", reply) for index, tool in enumerate(choice.callable_tools))
    return [f"calls: {calls}", f"call: {' | '.join(alternatives)}"]


def _call(name: str, arguments: str, reply: ReplyFormat) -> str:
    format = reply.calls
    if format.after_name is not None:
        markers = (_marker(each, reply) + (f" /{_ID}/" if each == CALL_ID else "") for each in format.after_name)
        return f"{_literal(name)} {' '.join(markers)} {arguments}"
    # Cut where JSON's own lexemes end: the lexer never goes back, and an answer in JSON may begin in the same way.
    head = ("{", '"name"', ": ", f'"{name}"', ", ", f'"{format.arguments_key}"', ": ")
    call_id = f'(", " {_literal(_ID_KEY)} ": " /"{_ID}"/)?' if format.listed else ""  # Mistral's models may add one.
    return f'{" ".join(map(_literal, head))} {arguments} {call_id} "}}"'


def _opening(reply: ReplyFormat) -> str:
    if not reply.calls.opening and PYTHON_TAG in reply.special_markers:
        return f"{_marker(PYTHON_TAG, reply)}?"
    return _marker(reply.calls.opening, reply)


def _marker(text: str, reply: ReplyFormat) -> str:
    return f"<[{reply.special_markers[text]}]>" if text in reply.special_markers else _literal(text)


def _literal(text: str) -> str:
    return json.dumps(text) if text else ""
