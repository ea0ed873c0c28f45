"""Reads the rows of a prompt file, one at a time."""

import codecs
import io
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from paddle_infer.errors import RequestError


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # Carried through to the output.
    error: str | None = None


def read_rows(path: Path) -> Iterator[Row]:
    """JSON Lines with a `prompt` field if the name ends in .jsonl or .ndjson, else a prompt on each line."""
    suffix = path.suffix.lower()
    if suffix in (".json", ".csv", ".tsv"):
        raise RequestError(f"{path}: {suffix} files are not read. Give JSON Lines (.jsonl), or a prompt on each line.")
    try:
        with path.open("rb") as file:
            wide = file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
            lines = io.TextIOWrapper(file, "utf-16" if wide else "utf-8-sig", errors="surrogateescape")
            for number, line in enumerate(lines, 1):
                if line.strip():
                    yield _parse_line(line.rstrip("\n"), number, as_json=suffix in (".jsonl", ".ndjson"))
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}. Check the --input path.") from None
    except UnicodeError:
        raise RequestError(f"{path} starts as UTF-16 but is cut off or damaged. Save it again as UTF-8.") from None


def _parse_line(line: str, number: int, as_json: bool) -> Row:
    if "\0" in line:
        return Row({"prompt": line}, f"Line {number} has NUL bytes. Save the file as UTF-8 text.")
    if not as_json:
        return Row({"prompt": line})
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        return Row({"prompt": line}, f"Line {number} is not valid JSON ({error}). Put one object on each line.")
    if not isinstance(fields, dict) or not isinstance(fields.get("prompt"), str | list):
        kept = fields if isinstance(fields, dict) else {"prompt": line}
        return Row(kept, f'Line {number} must be an object whose "prompt" is a string or a list of token ids.')
    return Row(fields)
