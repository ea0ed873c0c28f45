"""What a table holds, as Python's csv module and pandas read it."""

import csv
import json
import re
from pathlib import Path

import pandas as pd
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import Result
from paddle_infer.jobs import exact_json
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.outputs.result_files import result_record
from paddle_infer.jobs.outputs.schema_fields import top_level_fields
from paddle_infer.jobs.outputs.table import Table

PIECES = st.sampled_from([*"=+-@,;\t\r\n\"' \\#＝猫é😀", "SUM(A1)", "1", "NA"])
CELLS = st.lists(PIECES, max_size=5).map("".join)
NAMES = st.sampled_from([start + name for start in ("", "input_", "answer_") for name in ("a", "text_2", "finish")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tables")


def written(path, records, fields=(), answer="text"):
    Table(path, {"properties": {name: {} for name in fields}}).write(lambda: records, answer)
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file, delimiter="," if path.suffix == ".csv" else "\t", strict=True))


def is_formula(cell):
    return cell.lstrip().startswith(tuple("=+-@＝")) and not re.fullmatch(r" *-1+(,1*)? *", cell)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=4), st.sampled_from([(".csv", ","), (".tsv", "\t")]))
def test_any_text_comes_back_and_none_is_a_formula(folder, pairs, kind):
    path = folder / f"any{kind[0]}"
    rows = written(path, [{"=id": first, "text": second} for first, second in pairs])
    frame = pd.read_csv(path, sep=kind[1], dtype=str, keep_default_na=False)
    assert [list(frame), *frame.to_numpy().tolist()] == rows and rows[0] == ["'=id", "text", "error"]
    assert [tuple(row[:2]) for row in rows[1:]] == [
        tuple(f"'{cell}" if is_formula(cell) or cell.startswith(("\t", "\r")) else cell for cell in pair)
        for pair in pairs
    ]


def test_the_bytes_are_what_excel_expects(folder):
    written(path := folder / "bytes.csv", [{"ID": "猫", "text": 'a "b"\nc'}, {"ID": "x;=1", "text": "y"}])
    assert path.read_bytes() == '\ufeffID,text,error\r\n猫,"a ""b""\nc",\r\n"x;=1","y",""\r\n'.encode()


def test_values_keep_their_spelling_and_pandas_finds_their_types(folder):
    fields = exact_json.loads('{"n": -3, "x": 1.10, "minus": "-2.5", "ok": true, "no": null, "list": ["é", 1e400]}')
    rows = written(path := folder / "types.csv", [fields | {"bad": "a\0b\udce9", "scores": [-0.5, 2.0]}], (), "scores")
    assert rows[1] == ["-3", "1.10", "-2.5", "true", "", '["é", 1e400]', r"a\u0000b\udce9", "[-0.5, 2.0]", ""]
    assert pd.read_csv(path).loc[0, ["n", "x", "minus", "ok"]].tolist() == [-3, 1.1, -2.5, True]


def test_a_table_is_read_back_as_an_input(folder):
    records = [{"prompt": 'One, "two"\n\nthree', "text": "a;b"}, {"prompt": "猫", "text": ""}]
    for name in ("again.csv", "again.tsv"):
        written(folder / name, records)
        assert [row.fields for row in PromptFile(str(folder / name)).rows()] == [r | {"error": ""} for r in records]


def test_an_unread_first_row_does_not_reorder_the_columns(folder):
    records = [
        {"prompt": "1,2,3", "error": "Too wide."},
        {"id": "2", "prompt": "b", "label": "no", "probabilities": {"yes": 0.25, "no": 0.75}},
        {"id": "3", "prompt": "c", "more": "m", "label": "yes", "probabilities": {"yes": 1.0, "no": 0.0}},
    ]
    assert written(folder / "order.csv", records, answer="label") == [
        ["id", "prompt", "more", "label", "probabilities.yes", "probabilities.no", "error"],
        ["", "1,2,3", "", "", "", "", "Too wide."],
        ["2", "b", "", "no", "0.25", "0.75", ""],
        ["3", "c", "m", "yes", "1.0", "0.0", ""],
    ]


def test_only_a_finished_answer_fills_the_schemas_columns(folder):
    whole = '{"id": {"a": [1]}, "error": "=1", "other": 2}'
    answers = [(whole, "stop"), (whole, "length"), (f"<think>{{}}</think>\n{whole}", "stop"), ("[1]", "stop")]
    records = [{"id": "7", "text": text, "finish_reason": reason} for text, reason in answers]
    header, *rows = written(folder / "schema.csv", records, ["id", "error", "absent"])
    assert header == ["input_id", "id", "answer_error", "absent", "text", "finish_reason", "error"]
    assert [row[1:4] for row in rows] == [['{"a": [1]}', "'=1", ""], ["", "", ""]] * 2
    assert [tuple(row[4:6]) for row in rows] == answers


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(NAMES, unique=True), st.lists(NAMES | st.sampled_from(["text", "error", "a_2"]), unique=True))
def test_no_clash_of_names_loses_a_cell(folder, inputs, fields):
    answers = [{"text": json.dumps({name: f"{number} {name}" for name in fields}), "number": number} for number in "12"]
    record = {name: f"given {name}" for name in inputs} | answers[0] | {"candidates": answers}
    header, row = written(folder / "clash.csv", [record], fields)
    expected = [f"given {name}" for name in inputs]
    for answer in answers:
        expected += [*json.loads(answer["text"]).values(), *answer.values()]
    assert row == [*expected, ""] and len(set(header)) == len(row)
    assert [row[header.index(name)] for name in ("text", "text_2")] == [each["text"] for each in answers]


def test_reasoning_is_kept_and_leaves_an_input_of_that_name_alone(folder):
    thought, plain = Result("4", [1], "stop", 1, reasoning="2 and 2"), Result("5", [1], "stop", 1)
    assert result_record({}, thought) == {"text": "4", "finish_reason": "stop", "reasoning": "2 and 2"}
    assert written(folder / "why.csv", [result_record({"reasoning": "mine"}, each) for each in (plain, thought)]) == [
        ["reasoning", "text", "finish_reason", "answer_reasoning", "error"],
        ["mine", "5", "stop", "", ""],
        ["mine", "4", "stop", "2 and 2", ""],
    ]


class Tree(pydantic.BaseModel):
    name: str
    children: list["Tree"]


@pytest.mark.parametrize(
    ("schema", "fields"),
    [
        (Tree.model_json_schema(), ["name", "children"]),
        ('{"properties": {"b": {"properties": {"inner": {}}}}, "required": ["a", "b"]}', ["b", "a"]),
        ({"anyOf": [{"required": ["b"]}, {"$ref": "#"}, True, {"allOf": [{"required": ["a"]}]}]}, ["b", "a"]),
        ({"$ref": "#/$defs/a~1b%20c/0", "$defs": {"a/b c": [{"$ref": "#/$defs/a~1b c/0", "required": ["x"]}]}}, ["x"]),
        ({"type": "array", "items": {"required": ["a"]}}, []),
        ({"properties": 3, "$ref": "#/missing/too", "oneOf": "x"}, []),
        (None, []),
    ],
)
def test_the_top_level_fields_of_a_schema(schema, fields):
    assert top_level_fields(schema) == fields


def test_a_cell_too_long_for_excel_is_whole_and_pointed_out(folder, capsys):
    for size in (32_767, 32_768):
        assert written(Path(folder, "long.csv"), [{"text": "x" * size}])[1][0] == "x" * size
        assert ("32,768 characters in a cell" in capsys.readouterr().err) == (size == 32_768)
