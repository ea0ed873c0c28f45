"""Reads JSON Lines, a JSON array, or indented objects one after another."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.decoding import Text
from paddle_infer.jobs.inputs.json_items import FILLER, FILLER_LINES, json_items
from paddle_infer.jobs.inputs.row import Row, encoding_error, named_like, quoted

_ARRAY = re.compile(r'\s*\[\s*[{"\]]')
_INDENTED_OBJECT = re.compile(r'\s*\{[ \t]*\n\s*"')
_LINE_WITH_OBJECT = re.compile(r"^\{.*\}[ \t]*$", re.MULTILINE)


def looks_like_json(head: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"(?:[^"\\\n]|\\.)*"\s*:|\s*\[\s*"(?:[^"\\\n]|\\.)*"\s*[,\]]', head) is not None


def json_rows(text: Text, name: str, column: str, says_lines: bool) -> Iterator[Row]:
    """The content tells the layouts apart, since JSON Lines often go by the name .json."""
    head = FILLER_LINES.sub(lambda filler: "\n" * filler[0].count("\n"), text.head, count=1)
    # In JSON Lines, an array on the first line is only a bad row.
    has_lines = re.match(r"\s*\[.*\][ \t]*\n", head) and _LINE_WITH_OBJECT.search(head)
    is_array = _ARRAY.match(head) if says_lines else head.lstrip().startswith("[")
    if (is_array and not has_lines) or _INDENTED_OBJECT.match(head):
        items = json_items(itertools.chain([head], text.after_head()), name, is_array=bool(is_array))
        for number, (line, item) in enumerate(items, 1):
            yield _row(item, f"Item {number}, on line {line},", column)
    else:
        for line, content in enumerate(text.lines(), 1):
            if content.strip() and not re.fullmatch(FILLER, content.strip()):
                yield _row(content.rstrip("\n"), f"Line {line}", column)


def _row(source: str, place: str, column: str) -> Row:
    if error := encoding_error(source, place):
        return Row({column: source}, error=error)
    pairs: list[tuple[str, Any]] = []

    def as_object(its_pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        pairs[:] = its_pairs  # The outermost object is the last to end.
        return dict(its_pairs)

    try:
        value = exact_json.loads(source.rstrip().removesuffix(","), object_pairs_hook=as_object)
    except (ValueError, RecursionError) as fault:
        cause = fault.msg if isinstance(fault, json.JSONDecodeError) else "it is too deep"
        return Row({column: source}, error=f'{place} is not valid JSON ({cause}). Write it as {{"{column}": "..."}}.')
    if isinstance(value, str):
        return Row({column: value}, value)
    if not isinstance(value, dict):
        return Row({column: source}, error=f'{place} must be a string, or an object with a "{column}".')
    names = [name for name, _ in pairs]
    found = [name for name in names if name == column] or [names[each] for each in named_like(column, names)]
    if not found:
        fix = "Name the field that holds the prompt with --prompt-column"
        if any(isinstance(each, list) for each in value.values()):
            fix += ", or if a list in it holds the rows, save that list by itself"
        return Row(value, error=f'{place} has no "{column}" among its fields ({quoted(value)}). {fix}.')
    if len(found) > 1:
        return Row(value, error=f"{place} has several prompts: {quoted(found)}. Keep one of them.")
    fields = {column if name == found[0] else name: each for name, each in value.items()}
    if not isinstance(fields[column], str | list):
        return Row(fields, error=f'{place} must have a "{column}" that is a string or a list of token ids.')
    return Row(fields, fields[column])
