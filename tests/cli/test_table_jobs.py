"""`--table` from the command line: its rows, its resuming, and the files that it must not overwrite."""

import errno
import io
import json
import os
from pathlib import Path
from unittest import mock

import jsonschema
import pandas as pd
import pytest

from paddle_infer import Engine, SamplingParams
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.resumable import ResumableOutput
from paddle_infer.jobs.outputs.table_cells import CellWriter
from tests.support.command import assert_refused, run_command
from tests.support.vision import build, random_image

INPUT = "id;Prompt;text\nbad\n007;One;=1+1\n2;Two;猫\n3;Three;\n"
GENERATE = ("generate", "--input", "in.csv", "--max-new-tokens", 3)
CAPTION = ("caption", "photos", "--max-new-tokens", 3)
TABLE = ("--table", "t.csv")
BOTH = (*TABLE, "--output", "o.jsonl")


@pytest.fixture(scope="module")
def models(model, tmp_path_factory):
    build("idefics3", captioner := tmp_path_factory.mktemp("captioner"))
    return {"text": model, "images": captioner}


@pytest.fixture(scope="module")
def engines(models):
    return {str(folder): Engine.from_pretrained(folder) for folder in models.values()}


@pytest.fixture
def run(models, engines, tmp_path, monkeypatch):
    """Can be stopped, as by Ctrl-C, once it has stored some rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EngineFactory, "load", lambda factory: engines[factory.model])
    Path("in.csv").write_text(INPUT)
    Path("photos").mkdir()
    Path("photos/0.png").write_text("Not an image.")
    for seed in (1, 2, 3):
        random_image(seed).save(f"photos/{seed}.png")
    append = ResumableOutput.append

    def run(command, *flags, stop_after=None):
        def append_and_stop(file, row):
            append(file, row)
            run.stored += 1
            if run.stored == stop_after:
                raise KeyboardInterrupt

        run.stored = 0
        with mock.patch.object(ResumableOutput, "append", append_and_stop):
            return run_command(command, "--model", models["images" if command == "caption" else "text"], *flags)

    return run


def read(source="t.csv", **options):
    return pd.read_csv(source, dtype=str, keep_default_na=False, **options)


def outputs():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.name not in ("in.csv", "photos")}


def test_generate_writes_the_inputs_columns_and_then_its_own(run, engines, model):
    assert run(*GENERATE, "--table", "t.TSV")[:2] == (1, "") and list(outputs()) == ["t.TSV"]
    table = read("t.TSV", sep="\t")
    results = engines[str(model)].generate(["One", "Two", "Three"], SamplingParams(max_new_tokens=3))
    assert table.drop(columns="error").to_dict("list") == {
        "id": ["", "007", "2", "3"],
        "prompt": ["bad", "One", "Two", "Three"],
        "input_text": ["", "'=1+1", "猫", ""],
        "text": ["", *(result.text for result in results)],
        "finish_reason": ["", "length", "length", "length"],
    }
    assert table.error.str.startswith("Line 2").tolist() == [True, False, False, False]


def test_captions_of_every_run_are_in_the_table(run):
    assert run(*CAPTION, "--output", "o.jsonl").code == 1
    random_image(4).save("photos/4.png")
    assert run(*CAPTION, *BOTH)[:2] == (1, "") and run.stored == 1
    rows, names = map(json.loads, Path("o.jsonl").read_bytes().splitlines()), list(read())
    assert names[:3] == ["image", "text", "finish_reason"] and "file_bytes" not in names
    assert read()[["image", "text", "error"]].to_numpy().tolist() == [
        [row["image"], row.get("text", ""), row.get("error", "")] for row in rows
    ]


def test_a_schemas_fields_are_columns(run):
    schema = {"properties": {"id": {"enum": ["是", "否"]}, "n": {"type": "integer", "minimum": -9, "maximum": -1}}}
    schema |= {"type": "object", "required": ["id", "n"], "additionalProperties": False}
    Path("schema.json").write_text(json.dumps(schema))
    assert run(*GENERATE, *TABLE, "--json-schema", "schema.json", "--max-new-tokens", 60).code == 1
    table = pd.read_csv("t.csv")[1:]
    assert list(table) == ["input_id", "prompt", "input_text", "id", "n", "text", "finish_reason", "error"]
    for row in table.itertuples():
        jsonschema.validate(answer := json.loads(row.text), schema)
        assert answer == {"id": row.id, "n": row.n}


@pytest.mark.parametrize(
    ("command", "first", "second"),
    [
        *((command, flags, flags) for command in (GENERATE, CAPTION) for flags in (TABLE, BOTH)),
        (GENERATE, BOTH[2:], BOTH),
        (GENERATE, TABLE, BOTH),
    ],
)
def test_a_stopped_run_gives_the_same_files(run, command, first, second):
    assert run(*command, *second).code == 1
    whole = outputs()
    Path("o.jsonl").unlink(missing_ok=True)
    Path("t.csv").write_text("old")
    assert run(*command, *first, stop_after=3).code == 130 and Path("t.csv").read_text() == "old"
    [unfinished] = set(outputs()) - {"t.csv"}
    os.truncate(unfinished, os.path.getsize(unfinished) - 9)
    assert_refused(run(*command, *second, "--max-new-tokens", 4), unfinished, "--max-new-tokens 3")
    assert run(*command, *second).code == 1 and run.stored == 2 and outputs() == whole


@pytest.mark.parametrize("command", [GENERATE, CAPTION])
def test_results_outlive_a_table_that_cannot_be_written(run, command):
    with mock.patch.object(CellWriter, "write", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert "Cannot write t.csv: No space left" in run(*command, *TABLE).err
    assert list(outputs()) == ["t.csv.partial"]
    with mock.patch.object(EngineFactory, "load", side_effect=AssertionError):
        assert run(*command, *TABLE).code == 1
    assert list(outputs()) == ["t.csv"] and len(read()) == 4


@pytest.mark.parametrize("command", [GENERATE, CAPTION])
def test_a_pipe_gets_every_row(run, command):
    def piped(*flags):
        source, sink = os.pipe()
        assert run(*command, *flags, f"/dev/fd/{sink}").code == 1
        os.close(sink)
        with open(source, "rb") as pipe:
            return pipe.read()

    lines, table = piped("--output"), piped("--table")
    assert not outputs() and len(read(io.BytesIO(table))) == 4
    run(*command, *TABLE, stop_after=2)
    assert piped(*TABLE, "--output") == lines and outputs() == {"t.csv": table}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((*GENERATE, "--table", "./in.csv"), "overwrite the input"),
        ((*GENERATE, *TABLE, "--output", "photos/../t.csv"), "overwrite each other"),
        ((*CAPTION, *TABLE, "--output", "t.csv.partial"), "overwrite each other"),
        ((*CAPTION, *TABLE, "--html", "t.csv"), "overwrite each other"),
        ((*GENERATE, "--table", "t.xlsx"), ".csv or .tsv"),
        ((*CAPTION, "--table", "photos/1.png"), ".csv or .tsv"),
        ((*GENERATE, "--table", "photos"), "is a folder"),
        ((*GENERATE, "--output", "o.jsonl", "--table", "missing/t.csv"), "Cannot write missing/t.csv"),
    ],
)
def test_a_bad_table_is_refused_before_any_work(run, arguments, words):
    assert_refused(run(*arguments), words)
    assert not outputs() and Path("in.csv").read_text() == INPUT


@pytest.mark.parametrize("arguments", [("generate", "", ""), ("caption", "photos/0.png")])
def test_a_run_in_which_every_row_fails_keeps_the_old_table(run, arguments):
    Path("t.csv").write_text("old")
    assert run(*arguments, *TABLE).code == 2 and outputs() == {"t.csv": b"old"}


@pytest.mark.parametrize("command", [GENERATE, CAPTION])
def test_an_output_named_like_a_table_is_json_lines_with_a_note(run, command):
    assert "give --table x.csv" in run(*command, "--output", "x.csv").err
    assert len([json.loads(line) for line in Path("x.csv").read_bytes().splitlines()]) == 4
