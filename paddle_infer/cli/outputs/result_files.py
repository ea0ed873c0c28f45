"""Writes results as JSON Lines."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from paddle_infer.errors import RequestError
from paddle_infer.generation.results import Result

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
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace").decode()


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


@contextmanager
def open_output(path: Path, partial: Path | None = None) -> Iterator[TextIO]:
    """Rows go to `partial`, by default NAME.partial, which takes the file's name once all are written."""
    if os.path.isdir(path):
        raise RequestError(f"--output {path} is a folder. Name a file.")
    is_direct = is_device(path)
    target = path if is_direct else partial or partial_path(path)
    try:
        with write_errors(path), target.open("w", encoding="utf-8", buffering=1) as file:
            yield file
        if not is_direct:
            with write_errors(path):
                os.replace(target, os.path.realpath(path))
    finally:
        if not is_direct and os.path.isfile(target) and target.stat().st_size == 0:
            target.unlink()


def is_device(path: Path) -> bool:
    """Such as a pipe or a terminal, which can be neither replaced nor read back."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def partial_path(path: Path) -> Path:
    return Path(f"{os.path.realpath(path)}.partial")


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RequestError(f"Cannot write {path}: {error.strerror}. Check the path and the free space.") from None
