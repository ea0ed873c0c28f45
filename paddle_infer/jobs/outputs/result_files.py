"""Writes results as JSON Lines."""

import sys
from typing import Any

from paddle_infer.generation.results import Result
from paddle_infer.jobs import exact_json

_OWN_FIELDS = ("finish_reason", "error", "token_ids", "logprobs", "top_logprobs", "candidates")


def result_row(fields: dict[str, Any], outcome: Result | str, answer: str = "text") -> dict[str, Any]:
    """The input's fields and then the result or the error. An input field with one of our names is renamed."""
    row, own = {}, (answer, *_OWN_FIELDS)
    for name, value in fields.items():
        kept = name
        while kept in own or (kept != name and kept in fields):
            kept = f"input_{kept}"
        row[kept] = value
    return row | ({"error": outcome} if isinstance(outcome, str) else _result_fields(outcome, answer))


def json_line(row: dict[str, Any]) -> str:
    # A lone surrogate, which a bad row can hold, becomes its JSON escape.
    return exact_json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode()


def print_row(row: dict[str, Any]) -> None:
    """Where stdout is not UTF-8, JSON's own escapes keep the line valid."""
    is_utf8 = (getattr(sys.stdout, "encoding", None) or "utf-8") == "utf-8"
    print(json_line(row) if is_utf8 else exact_json.dumps(row), flush=True)


def _result_fields(result: Result, answer: str) -> dict[str, Any]:
    fields: dict[str, Any] = {answer: result.text, "finish_reason": result.finish_reason}
    if result.logprobs is not None or not result.text:
        fields["token_ids"] = result.token_ids
    if result.logprobs is not None:
        fields["logprobs"] = result.logprobs
    if result.top_logprobs is not None:
        fields["top_logprobs"] = result.top_logprobs
    if result.candidates:
        fields["candidates"] = [_result_fields(candidate, answer) for candidate in result.candidates]
    return fields
