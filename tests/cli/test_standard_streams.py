"""A stdout that cannot be written ends every command with a message or in silence, never with a traceback."""

import json
import os
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

from paddle_infer.cli.app import main
from paddle_infer.cli.paddlenlp.scripts import predictor
from tests.support.command import ROOT

needs_full_device = pytest.mark.skipif(not os.path.exists("/dev/full"), reason="There is no /dev/full.")


def closed_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return writing


def exit_code(start, arguments, stdout):
    with redirect_stdout(stdout), pytest.raises(SystemExit) as ended:
        start(arguments.split())
    return ended.value.code


@pytest.fixture(autouse=True)
def ids(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    (tmp_path / "ids.jsonl").write_text('{"prompt": [5, 6]}')


@needs_full_device
@pytest.mark.parametrize(
    ("start", "arguments"),
    [
        (main, "--help"),
        (main, "info"),
        (main, "generate --model {} --input ids.jsonl --max-new-tokens 1"),
        (predictor, "--model {} --input ids.jsonl --max_length 1"),
        (predictor, "--help"),
    ],
)
def test_a_full_disk_and_a_closed_pipe(tiny_folder, capsys, start, arguments):
    arguments = arguments.format(tiny_folder)
    with open("/dev/full", "w") as full, open(closed_pipe(), "w") as pipe:
        assert exit_code(start, arguments, pipe) == 141 and not capsys.readouterr().err
        Path("output.json.partial").unlink(missing_ok=True)
        assert exit_code(start, arguments, full) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith("error: Cannot write stdout: No space left")


def test_json_stays_valid_on_a_stdout_that_is_not_utf8(tiny_folder, tmp_path):
    (tmp_path / "ids.jsonl").write_text(json.dumps({"prompt": [5], "note": "é😀"}))
    with open("out", "w", encoding="ascii") as stdout:
        assert exit_code(main, f"generate --model {tiny_folder} --input ids.jsonl --logprobs", stdout) == 0
    assert json.loads((tmp_path / "out").read_text())["note"] == "é😀"


def test_results_are_not_dropped_for_want_of_a_stdout(capsys):
    assert exit_code(main, "info", None) == 2 and "Cannot write stdout" in capsys.readouterr().err


@needs_full_device
def test_an_output_that_is_a_full_device_or_a_closed_pipe(tiny_folder, capsys):
    arguments, pipe = f"generate --model {tiny_folder} --input ids.jsonl --max-new-tokens 1 --output", closed_pipe()
    assert exit_code(main, f"{arguments} /dev/fd/{pipe}", sys.stdout) == 141
    os.close(pipe)
    assert exit_code(main, f"{arguments} /dev/full", sys.stdout) == 2
    assert capsys.readouterr().err.startswith("error: Cannot write /dev/full: No space left")


@needs_full_device
def test_the_exit_code_outlives_the_flush_at_exit_with_stderr_full_too():
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "paddle_infer", "--help"]
        assert subprocess.run(command, cwd=ROOT, stdout=full, stderr=full, check=False).returncode == 2
