import csv
import json
import re
import shlex
from dataclasses import asdict
from pathlib import Path

import pytest

from paddle_infer import Engine
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.worklists.prompts import PromptWorklist
from tests.support.command import assert_refused, run_command

LABELS = ["billing", "bug", "bug report"]
TICKETS = "label,subject,body\nold,Refund,Charged twice\n,Crash,It {stops}\nx,Hello,Thanks\n"


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model, "float32")


@pytest.fixture
def classify(model):
    return lambda *flags: run_command("classify", "--model", model, "--weights", "float32", *flags)


@pytest.fixture
def tickets(tmp_path):
    (tmp_path / "tickets.csv").write_text(TICKETS)
    return "--input", tmp_path / "tickets.csv", "--template", "{subject}: {body}"


def read_records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize(
    ("flags", "labels"),
    [(["--labels", "billing, bug,bug report"], LABELS), (["--labels", "a, b", "--labels", "c"], ["a, b", "c"])],
)
def test_one_prompt_prints_its_labels_best_first(classify, engine, flags, labels):
    chances = engine.classify("Topic:", labels)[0].probabilities
    lines = [f"{label}\t{chances[label]:.3f}\n" for label in sorted(chances, key=chances.get, reverse=True)]
    assert classify("Topic:", *flags) == (0, "".join(lines), "")


def test_a_table_gets_the_engines_labels(classify, engine, tickets, tmp_path):
    table = tmp_path / "labelled.csv"
    outcome = classify(*tickets, "--labels", ",".join(LABELS), "--system", "Sort it.", "--table", table)
    assert (outcome.code, outcome.out) == (0, "") and "3 rows done, 0 failed" in outcome.err
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert [row["input_label"] for row in rows] == ["old", "", "x"]
    for row in rows:
        user = {"role": "user", "content": f"{row['subject']}: {row['body']}"}
        (result,) = engine.classify(engine.chat_prompt([{"role": "system", "content": "Sort it."}, user]), LABELS)
        assert row["label"] == result.label
        assert {label: float(row[f"probabilities.{label}"]) for label in LABELS} == result.probabilities


def test_the_readmes_command_labels_every_ticket(smollm2, tmp_path, monkeypatch):
    root = Path(__file__).parents[2]
    [command] = re.findall(r"^paddle-infer (classify .*)", (root / "README.md").read_text().replace("\\\n", ""), re.M)
    (tmp_path / "examples").symlink_to(root / "examples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(EngineFactory, "load", lambda _: smollm2)
    assert run_command(*shlex.split(command)).code == 0
    with open("labelled.csv", encoding="utf-8-sig", newline="") as table:
        assert [row["label"] for row in csv.DictReader(table)] == ["payment", "delivery", "software"] * 3


def test_bad_rows_fail_alone(classify, engine, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\n".join(map(json.dumps, [{"prompt": "a"}, {"id": 1}, {"prompt": "b " * 130}, {"prompt": "c"}])))
    assert classify("--input", source, "--labels", "yes,no", "--output", output).code == 1
    first, absent, long, last = read_records(output)
    assert [first, last] == [{"prompt": each} | asdict(engine.classify(each, ["yes", "no"])[0]) for each in "ac"]
    assert "prompt" in absent["error"] and "context holds 128" in long["error"]


def test_a_run_resumes_only_with_the_same_labels(classify, tickets, tmp_path, monkeypatch):
    def run(labels, name):
        return classify(*tickets, "--labels", labels, "--output", tmp_path / name)

    def add_and_interrupt(*arguments):
        add(*arguments)
        raise KeyboardInterrupt

    add = PromptWorklist.add
    with monkeypatch.context() as patch:
        patch.setattr(PromptWorklist, "add", add_and_interrupt)
        assert run("yes,no", "resumed.jsonl").code == 130
    assert_refused(run("yes,maybe", "resumed.jsonl"), "--labels")
    assert "Resuming after prompt 1" in run("yes,no", "resumed.jsonl").err
    run("yes,no", "whole.jsonl")
    assert read_records(tmp_path / "resumed.jsonl") == read_records(tmp_path / "whole.jsonl")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["a"], "--labels yes,no"),
        (["--labels", "yes", "no"], "--labels yes,no"),
        (["a", "--labels", "yes,,no"], "empty"),
        (["a", "--labels", "yes,yes"], "twice"),
        (["--labels", "yes,no"], "no prompt"),
        (["a", "b", "--labels", "yes,<|im_end|>"], "special token"),
    ],
)
def test_refusals(classify, flags, words):
    assert_refused(classify(*flags), words)
