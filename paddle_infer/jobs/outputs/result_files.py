"""Writes results as JSON Lines."""

import sys
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from paddle_infer.generation.params import SamplingParams
from paddle_infer.generation.results import Result
from paddle_infer.jobs import exact_json

Record = dict[str, Any]  # One line of an output.

_READ_BY_JOBS = ("error", "finish_reason", "candidates")  # Whatever the task, so no input field may have these names.
_OWN_FIELDS = ("token_ids", "logprobs", "top_logprobs")


@dataclass(frozen=True)
class JobResult(Result):
    """A result with what only the tokenizer can tell, which on Ray is in the worker alone."""

    top_tokens: list[dict[int, str]] | None = None  # The text of each id in `top_logprobs`.
    has_chat_template: bool = False


def result_record(fields: dict[str, Any], outcome: Result | str, answer: str = "text") -> Record:
    """The input's fields and then the result or the error."""
    record = input_fields(fields, (answer, *_OWN_FIELDS))
    return record | ({"error": outcome} if isinstance(outcome, str) else _result_fields(outcome, answer, record))


def input_fields(fields: dict[str, Any], own: Collection[str]) -> Record:
    """The start of a record. A field with one of the job's own names gets the prefix `input_`."""
    record = {}
    for name, value in fields.items():
        kept = name
        while kept in own or kept in _READ_BY_JOBS or (kept != name and kept in fields):
            kept = f"input_{kept}"
        record[kept] = value
    return record


def is_cut_off(record: Record) -> bool:
    """Whether the token limit ended any of the record's answers."""
    return any(each.get("finish_reason") == "length" for each in record.get("candidates") or [record])


def needs_json(params: SamplingParams) -> bool:
    """Whether the results hold more than plain text can show."""
    return params.logprobs or params.top_logprobs > 0


def json_line(record: Record) -> str:
    # A lone surrogate, which a bad row can hold, becomes its JSON escape.
    return exact_json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace").decode()


def print_record(record: Record) -> None:
    """Where stdout is not UTF-8, JSON's own escapes keep the line valid."""
    is_utf8 = (getattr(sys.stdout, "encoding", None) or "utf-8") == "utf-8"
    print(json_line(record) if is_utf8 else exact_json.dumps(record), flush=True)


def _result_fields(result: Result, answer: str, taken: Collection[str]) -> dict[str, Any]:
    fields: dict[str, Any] = {answer: result.text, "finish_reason": result.finish_reason}
    if result.reasoning is not None:
        fields[_free_name("reasoning", taken)] = result.reasoning
    if result.logprobs is not None or not result.text:
        fields["token_ids"] = result.token_ids
    if result.logprobs is not None:
        fields["logprobs"] = result.logprobs
    if result.top_logprobs is not None:
        fields["top_logprobs"] = result.top_logprobs
    if isinstance(result, JobResult) and result.top_tokens is not None:
        fields[_free_name("top_tokens", taken)] = result.top_tokens
    if result.candidates:
        fields["candidates"] = [_result_fields(candidate, answer, taken) for candidate in result.candidates]
    return fields


def _free_name(name: str, taken: Collection[str]) -> str:
    """Here ours gives way to an input's field of the same name, as most results have no such field."""
    while name in taken:
        name = f"answer_{name}"
    return name
