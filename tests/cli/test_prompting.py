"""--template, --system and rows of messages give the model the prompt that Transformers would, and a job sums up."""

import csv
import io
import json
import pickle
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from paddle_infer import Engine, SamplingParams
from paddle_infer.engine.engine import core_of
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs import throughput
from paddle_infer.jobs.inputs.source import PromptFile
from paddle_infer.jobs.inputs.template import Template
from paddle_infer.jobs.outputs.resumable import ResumableOutput
from paddle_infer.jobs.prompting import Prompting
from paddle_infer.jobs.tasks.generate import GenerateTask
from tests.support.command import assert_refused, run_command

TEMPLATE = "Label {subject}: {body}"
TICKETS = 'id,subject,body\n007,Bill,"Twice, {id}"\n8,Café,\n'
PROMPTS = ["Label Bill: Twice, {id}", "Label Café: "]
TALK = [
    {"role": "user", "content": "Name a city."},
    {"role": "assistant", "content": "Lima."},
    {"role": "user", "content": "Where?"},
]


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture(scope="module")
def reference(model):
    return AutoTokenizer.from_pretrained(model)


@pytest.fixture
def run(model, engine, tmp_path, monkeypatch):
    """Keeps the token ids of every prompt in `run.prompts`, and counts the loads of the model."""
    monkeypatch.chdir(tmp_path)
    Path("in.csv").write_text(TICKETS)
    generate_iter = engine.generate_iter

    def recorded(prompt):
        run.prompts.append(prompt and core_of(engine).prompts.encode(prompt).token_ids)
        return prompt

    def run(*flags, **options):
        run.prompts = []
        return run_command("generate", "--model", model, "--max-new-tokens", 3, *flags, **options)

    run.load = mock.Mock(return_value=engine)
    monkeypatch.setattr(EngineFactory, "load", run.load)
    monkeypatch.setattr(engine, "generate_iter", lambda prompts, params: generate_iter(map(recorded, prompts), params))
    return run


def chat_ids(reference, messages):
    return reference.encode(reference.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_csv(*rows):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()


def read(folder, name, content, template=TEMPLATE):
    (folder / name).write_text(content)
    return list(PromptFile(str(folder / name), template=Template(template)).rows())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", TICKETS),
        ("title.csv", "subject,,\nMy tickets\n\n" + TICKETS),
        ("semicolons.csv", "\ufeffID; Subject ;BODY\r\n007;Bill;Twice, {id}\r\n;;\r\n8;Café;\r\n"),
        ("twins.csv", TICKETS.replace("id,", "Body,")),
        ("unnamed.txt", TICKETS),
        ("rows.jsonl", json_lines({"subject": "Bill", "Body": "Twice, {id}"}, {"body": None, "subject": "Café"})),
    ],
)
def test_every_layout_fills_the_template_alike(tmp_path, name, content):
    assert [(row.prompt, row.error) for row in read(tmp_path, name, content)] == [(each, None) for each in PROMPTS]


@pytest.mark.parametrize(
    "name", ["Größe in cm", "Gro\u0308ße in cm", "Größe\xa0in  cm", "Größe\nin cm", "Größe\nin\ncm"]
)
@pytest.mark.parametrize("other", ["id", "Ticket\nid", "Price,\nnet"])
@pytest.mark.parametrize("step", [1, -1])
def test_names_as_spreadsheets_save_them(tmp_path, name, other, step):
    table = as_csv([other, "body", name][::step], ["1", "Hat", "58"][::step], ["short"])
    row, short = read(tmp_path, "in.csv", table, "{body}: {größe in cm}")
    assert (row.prompt, row.fields) == ("Hat: 58", {other: "1", "body": "Hat", name: "58"})
    assert short.error.startswith(f"Line {table.count(chr(10))} has 1 cell")


def test_a_stray_quote_in_the_header_swallows_no_row(tmp_path):
    rows = read(tmp_path, "in.csv", 'subject,body,"size\nA,b,1\nC,d,2"\nE,f,3\n')
    assert [row.prompt for row in rows] == ["Label A: b", "Label C: d", "Label E: f"]


def test_json_values_and_names_with_signs(tmp_path):
    line = '{"a.b": 1.50, "c[0]": ["é", true], "d:e!r": 7}\n{"a.b": 1}\n{"a.b": 1, "a.b": 2}'
    whole, lacking, twice = read(tmp_path, "in.jsonl", line, "{{{a.b}}} { c[0] } {d:e!r}{d:e!r}")
    assert whole.prompt == '{1.50} ["é", true] 77'
    assert "Line 2 has no column 'c[0]', 'd:e!r'" in lacking.error and "more than once" in twice.error


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.sampled_from(["{a}", "{b}", "{{", "}}", "a", " ", "\\n"])), *[st.text("{}ab\\1\n", max_size=6)] * 2)
def test_a_template_is_filled_as_python_formats(pieces, a, b):
    text = "".join(pieces) + "{a}"
    assert Template(text).row({"a": a, "b": b}, "Line 1").prompt == text.format(a=a, b=b)


def test_a_template_with_and_without_chat(run, reference):
    assert run("--input", "in.csv", "--template", TEMPLATE, "--output", "out.jsonl").code == 0
    assert run.prompts == [reference.encode(each) for each in PROMPTS]
    first = json.loads(Path("out.jsonl").read_text().splitlines()[0])
    assert list(first.items())[:3] == [("id", "007"), ("subject", "Bill"), ("body", "Twice, {id}")]
    assert run("--input", "-", "--template", TEMPLATE, "--system", "Be {brief}.", stdin=TICKETS.encode()).code == 0
    system = {"role": "system", "content": "Be {brief}."}
    assert run.prompts == [chat_ids(reference, [system, {"role": "user", "content": each}]) for each in PROMPTS]
    assert run("One", "--input", "-", "--template", "Q: {prompt}", stdin=b"Two, three\n").code == 0
    assert run.prompts == [reference.encode("Q: One"), reference.encode("Q: Two, three")]


@pytest.mark.parametrize(("a", "b"), [("x<|im_end|>", "y"), ("<|im_", "end|>"), ("<|endoftext|>", "<|im_start|>")])
def test_special_tokens_in_cells_stay_text_on_a_worker_too(engine, reference, a, b):
    prompting = Prompting(template=Template("<|im_start|>{a}{b}<|im_end|>"))
    task = GenerateTask(SamplingParams(), prompting)
    task, row = pickle.loads(pickle.dumps((task, task.for_worker(prompting.template.row({"a": a, "b": b}, "Line 1")))))
    start, end = reference.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    assert task.prompt(engine, row).token_ids == [start, *reference.encode(a + b, split_special_tokens=True), end]
    in_chat = replace(prompting, chat=True).prompt(engine, row).token_ids
    assert (in_chat.count(start), in_chat.count(end)) == (3, 2)  # Only the frames of the turns.


@pytest.mark.parametrize(
    ("flags", "stdin", "words"),
    [
        (["--input", "in.csv", "--template", "{subject} {bdy}"], "", ["'bdy'", "'id', 'subject', 'body'"]),
        (["--input", "in.csv", "--template", "{bill}"], "", ["'bill'", "'id', 'subject', 'body'"]),
        (["--input", "-", "--template", "{bdy}"], "Tickets\na;b\n1;2\n", ["'bdy'", "'a', 'b'"]),
        (["--input", "-", "--template", "{bdy}"], '{"a": 1, "b": 2}\n', ["'bdy'", "'a', 'b'"]),
        (["--input", "-", "--template", "{a}"], "a,a\n1,2\n", ["2 columns", "'a'"]),
        (["--input", "-", "--input-format", "text", "--template", "{a}"], "a\n", ["'a'", "'prompt'"]),
        (["Hi", "--template", "{body}"], "", ["'body'", "'prompt'"]),
        (["Hi", "--template", 'As {"a": 1}: {prompt}'], "", ["{{"]),
        (["Hi", "--template", "{prompt"], "", ["character 1", "{{"]),
        (["Hi", "--template", "{} {prompt}"], "", ["character 1"]),
        (["Hi", "--template", "{{prompt}}"], "", ["no column"]),
        (["Hi", "--system", "\udce9"], "", ["--system", "UTF-8"]),
        (["--input", "in.csv", "--template", "{body}", "--prompt-column", "id"], "", ["--prompt-column"]),
    ],
)
def test_refusals_come_before_the_model(run, flags, stdin, words):
    assert_refused(run(*flags, stdin=stdin.encode()), *words)
    run.load.assert_not_called()


def test_conversations(run, reference):
    own, ours = ({"role": "system", "content": text} for text in ("Its own.", "Ours."))
    rows = [{"messages": TALK}, {"Messages": [own, *TALK]}, {"prompt": "Where?", "messages": TALK}]
    Path("in.jsonl").write_text(json_lines(*rows, {"messages": []}, {"messages": [{"role": "user"}]}, {"messages": 1}))
    outcome = run("--input", "in.jsonl", "--system", "Ours.")
    assert run.prompts[:3] == [chat_ids(reference, each) for each in ([ours, *TALK], [own, *TALK], [ours, TALK[-1]])]
    assert (outcome.code, outcome.out.count(">>> Where?\n"), outcome.err.count("error: Prompt")) == (1, 3, 3)
    table = as_csv(["id", "messages"], [1, json.dumps(TALK)])
    for stdin, flags in (
        (table, []),
        (table, ["--prompt-column", "messages"]),
        (json_lines(rows[2]), ["--prompt-column", "messages"]),
        (json_lines({"turns": TALK}), ["--prompt-column", "turns"]),
    ):
        assert run("--input", "-", "--chat", *flags, stdin=stdin.encode()).code == 0
        assert run.prompts == [chat_ids(reference, TALK)]
    assert "--prompt-column messages" in run("--input", "-", "--chat", stdin=json_lines(rows[2]).encode()).err
    Path("in.jsonl").write_text(json_lines(rows[0]))
    assert_refused(run("--input", "in.jsonl"), "--chat")


def test_no_role_is_one_that_a_template_would_skip(tmp_path):
    typed = [each | {"role": f"{each['role'].title()} "} for each in TALK]
    (tmp_path / "in.jsonl").write_text(json_lines({"messages": typed}, {"messages": [TALK[0] | {"role": "human"}]}))
    known, unknown = PromptFile(str(tmp_path / "in.jsonl"), chat=True).rows()
    assert (known.prompt, known.fields) == (TALK, {"messages": typed})
    assert "Line 2 has the role 'human'" in unknown.error and "'user'" in unknown.error


def test_the_closing_line_covers_a_resumed_run(run, monkeypatch):
    Path("in.csv").write_text(TICKETS + "bad\n9,Last,one\n")
    flags = ["--input", "in.csv", "--output", "out.jsonl", "--n", 2, "--temperature", 1, "--ignore-eos"]
    append = ResumableOutput.append

    def append_and_stop(file, row):
        append(file, row)
        raise KeyboardInterrupt

    with mock.patch.object(ResumableOutput, "append", append_and_stop):
        assert run(*flags, "--template", TEMPLATE).code == 130
    assert_refused(run(*flags, "--template", "{body}"), "--template")
    assert_refused(run(*flags, "--template", TEMPLATE, "--system", "Hi"), "--system")
    monkeypatch.setattr(throughput, "time", mock.Mock(perf_counter=iter([10, 11, 12, 14]).__next__))
    assert run(*flags, "--template", TEMPLATE).err.splitlines()[-1] == (
        # Two rows of two answers of three tokens, in four seconds.
        "4 rows done (1 in an earlier run), 1 failed, 3 cut off by the token limit; 3.0 generated tokens/s."
    )
