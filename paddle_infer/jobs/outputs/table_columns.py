"""Lays records out as columns: the input's, then a schema's fields, and then the job's own."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

from paddle_infer.jobs import exact_json
from paddle_infer.jobs.outputs.result_files import Record


class _Column(NamedTuple):
    source: Literal["input", "schema", "own"]
    name: str
    candidate: int = 1  # Which of a row's answers, with --n.


_ERROR = _Column("own", "error")
# Where names clash, the job's own column keeps its name, and then the schema's field does.
_PREFIXES = {"own": "", "schema": "answer_", "input": "input_"}


class TableColumns:
    """A record holds the input's fields, and after them `answer_field` or `error`, which opens the job's own."""

    def __init__(self, records: Iterable[Record], answer_field: str, schema_fields: Sequence[str]) -> None:
        """Reads the records through, since rows of JSON need not have the same fields."""
        self._answer_field = answer_field
        self._schema_fields = schema_fields
        of_results: dict[_Column, Any] = {}
        of_failures: dict[_Column, Any] = {}  # A row that could not be read does not have the input's order.
        for record in records:
            (of_failures if "error" in record else of_results).update(self._cells(record))
        found = of_results | of_failures | {_ERROR: None}
        self._columns = sorted(found, key=lambda each: (each.source != "input", each == _ERROR, each.candidate))

    def header(self) -> list[str]:
        """The names, which all differ."""
        wanted = {
            column: column.name if column.candidate == 1 else f"{column.name}_{column.candidate}"
            for column in self._columns
        }
        owners: dict[str, _Column] = {}
        by_rank = [column for source in _PREFIXES for column in self._columns if column.source == source]
        for column in by_rank:
            owners.setdefault(wanted[column], column)
        for column in by_rank:
            while owners.setdefault(wanted[column], column) != column:
                wanted[column] = f"{_PREFIXES[column.source] or '_'}{wanted[column]}"
        return list(wanted.values())

    def values(self, record: Record) -> list[Any]:
        cells = dict(self._cells(record))
        return [cells.get(column) for column in self._columns]

    def _cells(self, record: Record) -> Iterator[tuple[_Column, Any]]:
        inputs = dict(itertools.takewhile(lambda item: item[0] not in (self._answer_field, "error"), record.items()))
        yield from ((_Column("input", name), value) for name, value in inputs.items())
        own = {name: value for name, value in record.items() if name not in inputs}
        for number, answer in enumerate(own.pop("candidates", None) or [own], 1):
            parsed = self._parsed(answer)
            yield from ((_Column("schema", name, number), parsed.get(name)) for name in self._schema_fields)
            for name, value in answer.items():
                if isinstance(value, dict):
                    yield from ((_Column("own", f"{name}.{key}", number), each) for key, each in value.items())
                else:
                    yield _Column("own", name, number), value

    def _parsed(self, answer: Record) -> dict[str, Any]:
        """An answer that was cut off has no fields, even if it happens to parse."""
        text = answer.get(self._answer_field)
        if not self._schema_fields or not isinstance(text, str) or answer.get("finish_reason") == "length":
            return {}
        for json_text in (text, text.partition("</think>")[2]):  # The schema holds only after a model's reasoning.
            try:
                value = exact_json.loads(json_text)
            except (ValueError, RecursionError):
                continue
            return value if isinstance(value, dict) else {}
        return {}
