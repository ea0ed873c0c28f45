"""`generate` from a file to a file: resuming, and keeping the input safe."""

import hashlib
import json
import os
import socket
import stat
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from paddle_infer import Engine, SamplingParams
from paddle_infer.cli.app import main
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.resumable import ResumableOutput
from paddle_infer.jobs.tasks.generate import row_seed
from tests.support.command import assert_refused, run_command, untimed

TABLE = "Prompt;settings;_checksum\nOne;007;a\nOne;007;a\nbad\nThree;1e3;b\nFour;;c\n"


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture
def run(model, engine, tmp_path, monkeypatch):
    """Can be stopped, as by Ctrl-C, once it has written some rows."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EngineFactory, "load", lambda _: engine)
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
            files = ("--output", "out.jsonl", *(() if "--input" in flags else ("--input", "in.csv")))
            return run_command("generate", "--model", model, "--max-new-tokens", 3, *files, *flags, **options)

    return run


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def rows_of(name="out.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def mode_of(name):
    return stat.S_IMODE(os.stat(name).st_mode)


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
        (TABLE, ["--special-tokens-in-messages"], ["--special-tokens-in-messages"]),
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
    assert untimed(run("--input", f"/dev/fd/{prompts}", "--output", f"/dev/fd/{sink}")) == (
        0,
        "",
        "2 rows done, 0 failed, 2 cut off by the token limit.\n",
    )
    assert [json.loads(line)["prompt"] for line in os.read(results, 4096).splitlines()] == ["One", "Two"]
    for descriptor in (prompts, results, sink):
        os.close(descriptor)


@pytest.mark.parametrize("name", ["/dev/fd/{}", "/proc/self/fd/{}", "link"])
@pytest.mark.parametrize("opened", ["a", "r+"])
def test_a_descriptor_of_a_file_is_written_where_it_stands(run, name, opened):
    Path("all.jsonl").touch()
    with open("all.jsonl", opened, buffering=1) as file:
        os.symlink(f"/dev/fd/{file.fileno()}", "link")
        file.write('{"prompt": "before"}\n')
        assert run("--output", name.format(file.fileno())).code == 1
        file.write('{"prompt": "after"}\n')
    assert [row["prompt"] for row in rows_of("all.jsonl")] == ["before", "One", "One", "bad", "Three", "Four", "after"]
    assert sorted(os.listdir()) == ["all.jsonl", "in.csv", "link"]


def test_a_socket_gets_the_failed_rows_in_their_place(run):
    ours, theirs = socket.socketpair()
    with ours, theirs, ours.makefile() as received:
        assert run("--input", "-", "--output", f"/dev/fd/{theirs.fileno()}", stdin=b"\xff\n\0\nHi\n").code == 1
        theirs.close()
        assert ["error" in json.loads(line) for line in received] == [True, True, False]


@pytest.mark.parametrize("mode", [0o600, 0o664, 0o400])
def test_a_replaced_output_keeps_its_mode_and_its_link(run, mode):
    Path("real").write_text("old")
    os.chmod("real", mode)
    os.symlink("real", "out.jsonl")
    run(stop_after=1)
    assert mode_of("real.partial") & 0o077 & ~mode == 0
    assert run().code == 1
    assert mode_of("real") == mode and os.readlink("out.jsonl") == "real" and len(rows_of()) == 5


@pytest.mark.parametrize("stop_after", [None, 2])
def test_a_run_in_which_every_row_fails_changes_nothing(run, stop_after):
    failing = ("--stop-token-ids", 99999)
    assert run(*failing).code == 2 and os.listdir() == ["in.csv"]
    run()
    before = contents()
    run(*failing, stop_after=stop_after)
    outcome = run(*failing)
    assert outcome.code == 2 and "nothing was written to out.jsonl" in outcome.err and contents() == before
    with open("out.jsonl", "a") as file:
        assert run(*failing, "--output", f"/dev/fd/{file.fileno()}").code == 2
    assert contents() == before


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda name: os.symlink("elsewhere", name)])
@pytest.mark.parametrize("name", ["out.jsonl.partial", "out.jsonl.partial.partial"])
def test_a_working_file_must_be_a_file(run, name, make):
    make(name)
    assert_refused(run(), name, "not a regular file")
    assert sorted(os.listdir()) == ["in.csv", name]


def test_numbers_are_carried_as_written_through_a_resume(run):
    fields = '"at": 1703600000.123456789, "more": [1e400, 1.50, -0, 1E5, {"n": 1%s}]' % ("0" * 5000)
    line = f'{{"prompt": "Hi", {fields}}}\n'
    Path("in.jsonl").write_text(line * 2)
    run("--input", "in.jsonl", stop_after=1)
    Path("other.jsonl").write_text(line.replace("6789", "6788") * 2)
    assert_refused(run("--input", "other.jsonl"), "another input")
    assert run("--input", "in.jsonl").code == 0 and Path("out.jsonl").read_text().count(fields) == 2


def test_a_row_of_the_first_release_resumes_though_its_numbers_were_rounded(run):
    Path("in.jsonl").write_text('{"prompt": "Hi", "at": 0.12345678901234567890}\n"Next"\n')
    run("--input", "in.jsonl", stop_after=1)
    [row] = rows_of("out.jsonl.partial")
    del row["settings"]["checksums"]
    rounded = b'[{"prompt": "Hi", "at": 0.12345678901234568}, "Hi"]'
    row["checksum"] = hashlib.blake2b(rounded, digest_size=8).hexdigest()
    Path("out.jsonl.partial").write_text(json.dumps(row) + "\n")
    outcome = run("--input", "in.jsonl")
    assert (outcome.code, run.written) == (0, 1) and "earlier release" in outcome.err


def test_each_row_has_its_own_seed_through_a_resume(run, engine):
    Path("in.csv").write_text('prompt\nRoll\nRoll\n"bad" row\nRoll\nRoll\n')
    flags = ("--temperature", 2, "--n", 2)

    def texts(seed):
        assert run(*flags, "--seed", seed).code == 1
        return [each["text"] for row in rows_of() for each in row.get("candidates", [])]

    whole = texts(7)
    [first] = engine.generate(["Roll"], SamplingParams(max_new_tokens=3, temperature=2, n=2, seed=7))
    assert whole[:2] == [each.text for each in first.candidates]
    assert len({*whole, *texts(8)}) == 16
    run(*flags, "--seed", 7, stop_after=3)
    assert texts(7) == whole and run.written == 2


def test_no_two_rows_of_neighbouring_seeds_share_a_seed():
    starts = [*range(-20, 20), -(2**63), 2**64 - 1]
    seeds = {SamplingParams(seed=row_seed(seed, number)).seed for seed in starts for number in range(40)}
    assert len(seeds) == len(starts) * 40


def test_a_line_of_30_megabytes_fails_alone(run):
    Path("in.txt").write_text("word " * 6_000_000 + "\nHi\n")
    outcome = run("--input", "in.txt")
    assert outcome.code == 1 and len(outcome.err) < 500
    failed, answered = rows_of()
    assert "context holds 128" in failed["error"] and "text" in answered


def test_flags_for_a_file_need_one():
    assert_refused(run_command("generate", "Hi", "--prompt-column", "q"), "--prompt-column", "--input")
    assert_refused(run_command("generate", "--input", "-"), "stdin has no prompts")
