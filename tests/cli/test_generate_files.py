"""`generate` from a file to a file: resuming, and keeping the input safe."""

import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from paddle_infer import Engine, SamplingParams
from paddle_infer.cli.app import main
from paddle_infer.cli.options import EngineFlags
from paddle_infer.cli.outputs.resumable import ResumableOutput
from tests.support.command import assert_refused, run_command

TABLE = "Prompt;settings;_checksum\nOne;007;a\nOne;007;a\nbad\nThree;1e3;b\nFour;;c\n"


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture
def run(model, engine, tmp_path, monkeypatch):
    """Can be stopped, as by Ctrl-C, once it has written some rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EngineFlags, "load", lambda _: engine)
    Path("in.csv").write_text(TABLE)
    append = ResumableOutput.append

    def run(*flags, stop_after=None, **options):
        def append_and_stop(file, row):
            append(file, row)
            run.written += 1
            if run.written == stop_after:
                raise KeyboardInterrupt

        run.written = 0
        with mock.patch.object(ResumableOutput, "append", append_and_stop):
            files = ("--input", "in.csv", "--output", "out.jsonl")
            return run_command("generate", "--model", model, "--max-new-tokens", 3, *files, *flags, **options)

    return run


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_a_table_from_a_file_or_from_stdin(run, engine):
    Path("out.jsonl").write_text("An earlier output is replaced.")
    assert run().code == 1
    rows = [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]
    results = engine.generate(["One", "Three"], SamplingParams(max_new_tokens=3))
    assert [rows[0], rows[3]] == [
        {"prompt": prompt, "settings": cell, "_checksum": other, "text": result.text, "finish_reason": "length"}
        for prompt, cell, other, result in zip(["One", "Three"], ["007", "1e3"], "ab", results, strict=True)
    ]
    assert len(rows) == 5 and rows[2].keys() == {"prompt", "error"}
    whole = contents()
    assert run("--input", "-", stdin=TABLE.encode("utf-16")).code == 1
    assert contents() == whole and sorted(whole) == ["in.csv", "out.jsonl"]


@pytest.mark.parametrize(("done", "cut"), [(1, 0), (1, 9), (3, 1), (4, 30), (5, 0), (5, 9)])
@pytest.mark.parametrize("source", ["in.csv", "-"])
def test_a_stopped_run_loses_and_repeats_no_row(run, source, done, cut):
    def again(**options):
        return run("--input", source, stdin=TABLE.encode(), **options)

    assert again().code == 1
    whole, partial = contents(), Path("out.jsonl.partial")
    Path("out.jsonl").write_text("old")
    assert again(stop_after=done).code == 130 and Path("out.jsonl").read_text() == "old"
    os.truncate(partial, partial.stat().st_size - cut)
    assert again().code == 1 and contents() == whole
    assert run.written == 5 - done + (cut > 1)


@pytest.mark.parametrize(
    ("table", "flags", "words"),
    [
        (TABLE.replace("One", "Uno"), [], ["another input", "prompt 1"]),
        (TABLE.replace("a\nbad", "b\nbad"), [], ["another input", "prompt 2"]),
        (TABLE[: TABLE.index("bad")], [], ["another input", "prompt 3"]),
        (TABLE, ["--max-new-tokens", 4], ["--max-new-tokens 3", "--max-new-tokens 4"]),
        (TABLE, ["--chat"], ["--chat"]),
        (TABLE, ["--weights", "int8"], ["--weights"]),
    ],
)
def test_old_rows_are_not_mixed_with_other_work(run, table, flags, words):
    run(stop_after=3)
    Path("in.csv").write_text(table)
    before = contents()
    assert_refused(run(*flags), "out.jsonl.partial", *words)
    assert contents() == before


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize("name", ["out.jsonl", "out.jsonl.partial", "out.jsonl.partial.partial"])
def test_no_link_lets_the_output_overwrite_the_input(run, link, name):
    link("in.csv", name)
    assert_refused(run(), "overwrite")
    assert contents() == {"in.csv": TABLE.encode(), name: TABLE.encode()}


def test_no_redirection_lets_the_output_overwrite_the_input(run, monkeypatch, capsys):
    with open("in.csv") as stdin, open("in.csv", "a") as stdout:
        monkeypatch.setattr(sys, "stdin", stdin)
        with pytest.raises(SystemExit, match="2"):
            main(["generate", "--input", "-", "--output", "in.csv"])
        with redirect_stdout(stdout), pytest.raises(SystemExit, match="2"):
            main(["generate", "--input", "in.csv"])
    assert capsys.readouterr().err.count("overwrite") == 2 and contents() == {"in.csv": TABLE.encode()}


def test_pipes_are_read_once_and_written_directly(run):
    (prompts, feed), (results, sink) = os.pipe(), os.pipe()
    os.write(feed, b"One\nTwo\n")
    os.close(feed)
    assert run("--input", f"/dev/fd/{prompts}", "--output", f"/dev/fd/{sink}") == (0, "", "")
    assert [json.loads(line)["prompt"] for line in os.read(results, 4096).splitlines()] == ["One", "Two"]
    for descriptor in (prompts, results, sink):
        os.close(descriptor)


def test_flags_for_a_file_need_one():
    assert_refused(run_command("generate", "Hi", "--prompt-column", "q"), "--prompt-column", "--input")
    assert_refused(run_command("generate", "--input", "-"), "stdin has no prompts")
