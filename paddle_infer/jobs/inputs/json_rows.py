"""Reads JSON Lines, a JSON array, or indented objects one after another."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.columns import PromptColumns
from paddle_infer.jobs.inputs.decoding import Text
from paddle_infer.jobs.inputs.json_items import FILLER, FILLER_LINES, json_items
from paddle_infer.jobs.inputs.row import Row, encoding_error

_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_LINE_WITH_OBJECT = re.compile(r"^\{.*\}[ \t]*$", re.MULTILINE)


def looks_like_json(head: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*[,\]]', head) is not None


def json_rows(text: Text, name: str, columns: PromptColumns, says_lines: bool) -> Iterator[Row]:
    """The content tells the layouts apart, since JSON Lines often go by the name .json."""
    head = FILLER_LINES.sub(lambda filler: "\n" * filler[0].count("\n"), text.head, count=1)
    # In JSON Lines, an array on the first line is only a bad row.
    has_lines = re.match(r"\s*\[.*\][ \t]*\n", head) and _LINE_WITH_OBJECT.search(head)
    is_array = _ARRAY.match(head) if says_lines else head.lstrip().startswith("[")
    if (is_array and not has_lines) or _INDENTED_OBJECT.match(head):
        items = json_items(itertools.chain([head], text.after_head()), name, is_array=bool(is_array))
        for number, (line, item) in enumerate(items, 1):
            yield _row(item, f"Item {number}, on line {line},", columns)
    else:
        for line, content in enumerate(text.lines(), 1):
            if content.strip() and not re.fullmatch(FILLER, content.strip()):
                yield _row(content.rstrip("\n"), f"Line {line}", columns)


def _row(source: str, place: str, columns: PromptColumns) -> Row:
    if error := encoding_error(source, place):
        return columns.unread_row(source, error)
    column = columns.required[0]
    pairs: list[tuple[str, Any]] = []

    def as_object(its_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs[:] = its_pairs  # The outermost object is the last to end.
        return dict(its_pairs)

    try:
        value = exact_json.loads(source.rstrip().removesuffix(","), object_pairs_hook=as_object)
    except (ValueError, RecursionError) as fault:
        cause = fault.msg if isinstance(fault, json.JSONDecodeError) else "it is too deep"
        return columns.unread_row(source, f'{place} is not valid JSON ({cause}). Write it as {{"{column}": "..."}}.')
    if isinstance(value, str):
        return columns.text_row(value, place)
    if not isinstance(value, dict):
        return columns.unread_row(source, f'{place} must be a string, or an object with a "{column}".')
    counts = Counter(name for name, _ in pairs)
    return columns.row(value, place, repeated=frozenset(name for name in counts if counts[name] > 1))
