"""Result files that a release left unfinished are still continued, by the command that began them."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from tests.release.frozen_sets import WHOLE_SETS
from tests.release.scripts import run_script
from tests.support.command import assert_refused

JOBS = {
    f"{root.name}/{name}": (root, job)
    for root in WHOLE_SETS
    for name, job in json.loads((root / "jobs" / "jobs.json").read_text()).items()
}


@pytest.fixture(params=JOBS)
def job(request, tmp_path, monkeypatch):
    """In a copy, whose files have other times and places than those that the release saw."""
    root, job = JOBS[request.param]
    shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copyfile)
    monkeypatch.chdir(tmp_path / "copy" / "jobs")
    return job


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]


def test_it_keeps_its_rows_and_gains_the_rest(job):
    expected = read_rows(Path(job["output"]).with_suffix(".finished.jsonl"))
    answer = "text" if "text" in expected[0] else "output"
    # A row that was done again would lose this mark.
    before, expected[0][answer] = json.dumps(expected[0][answer]).encode(), "kept"
    unfinished = Path(job["unfinished"])
    unfinished.write_bytes(unfinished.read_bytes().replace(before, b'"kept"', 1))

    for _ in range(2 if job["unfinished"] == job["output"] else 1):  # A caption file now has rows of two releases.
        outcome = run_script(*shlex.split(job["command"]))
        assert outcome.code == job["code"], outcome
        for row, released in zip(read_rows(job["output"]), expected, strict=True):
            fields = released.keys() - {"settings"}
            assert {name: row[name] for name in fields} == {name: released[name] for name in fields}
    assert not Path(f"{job['output']}.partial").exists()


def test_it_is_not_continued_with_other_settings(job):
    before = Path(job["unfinished"]).read_bytes()
    outcome = run_script(*shlex.split(job["command"]), "--frequency-penalty", 0.5)
    assert_refused(outcome, job["unfinished"], "--frequency-penalty")
    assert Path(job["unfinished"]).read_bytes() == before


def test_it_is_not_continued_with_other_weights(job):
    before = Path(job["unfinished"]).read_bytes()
    for weights in (*Path("..").glob("exports/*/model.pdiparams"), Path("../checkpoint/model.safetensors")):
        with weights.open("r+b") as file:
            file.seek(weights.stat().st_size // 2)
            file.write(bytes(4096))
    outcome = run_script(*shlex.split(job["command"]))
    assert_refused(outcome, job["unfinished"])
    assert Path(job["unfinished"]).read_bytes() == before
