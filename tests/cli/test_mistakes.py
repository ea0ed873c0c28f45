"""Ordinary mistakes get a note on stderr, or an error that names the remedy."""

import json
import random
import shutil
from unittest import mock

import pytest

from paddle_infer import Engine, RequestError
from paddle_infer.jobs.inputs.source import PromptFile
from tests.support.command import assert_refused, run_command
from tests.support.vision import random_image


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture
def run(engine, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Engine, "from_pretrained", lambda *_, **__: engine)
    return lambda *flags: run_command("generate", "--model", model, "--max-new-tokens", 2, *flags)


@pytest.fixture
def notes(tmp_path, monkeypatch):
    """What a command says before it loads a model."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my rows.txt").write_text("Hi\n")
    random_image(0).save(tmp_path / "cat.png")

    def said(*arguments):
        with mock.patch.object(Engine, "from_pretrained", side_effect=RequestError("Far enough.")):
            outcome = run_command(*arguments)
        *lines, last = outcome.err.splitlines()
        assert (outcome.out, last) == ("", "error: Far enough.")
        return lines

    return said


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["generate", "Hi", "--top-p", 0.9], ["--top-p has no effect", "give --temperature"]),
        (["chat", "--top-k", 5, "--min-p", 0.1, "--temperature", 0], ["--top-k and --min-p have no effect"]),
        (["caption", "cat.png", "--top-p", 0.9, "--num-beams", 2], ["--top-p", "--num-beams"]),
        (["generate", "my rows.txt"], ["--input 'my rows.txt'"]),
        (["generate", "cat.png"], ["paddle-infer caption"]),
        (["generate", "-"], ["--input -"]),
        (["embed", "my rows.txt"], ["as a text", "--input"]),
        (["rerank", "my rows.txt", "--query", "Hi"], ["as a document", "--input"]),
        (["classify", "my rows.txt", "--labels", "a,b"], ["as a prompt", "--input"]),
        (["generate", "Hi", "--system", "my rows.txt"], ["""--system "$(cat 'my rows.txt')\""""]),
        (["generate", "Translate:", "--input", "my rows.txt"], ["a prompt of its own", "--template"]),
        (["caption", "cat.png", "--prompt", "Who?", "--prompt=Where?"], ["--prompt is given 2 times", "last"]),
        (["embed", "Hi", "--prompt", "a", "--prompt", "b"], ["--prompt is given 2 times"]),
        (["generate", "--input", "a.txt", "--input", "my rows.txt"], ["--input is given 2 times"]),
        (["generate", "Hi", "--stop", ".", "--stop", r"\n\n"], ["line break", r"--stop $'\n'"]),
        (["generate", "Hi", "--template", r"Q:\t{prompt}"], ["a tab", r"--template $'\t'"]),
    ],
)
def test_a_mistake_gets_one_note_and_the_command_goes_on(notes, arguments, words):
    [note] = notes(*arguments)
    assert all(word in note for word in words), note


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "Hi", "--top-p", 0.9, "--temperature", 1],
        ["generate", "Hi", "--sampler", "nucleus(0.9)"],
        ["generate", "Hi", "--top-p", 1, "--top-k", -1],
        ["generate", "Hi", "--stop", "\n", "--stop", "."],
        ["generate", ".", "x" * 5000, "a\0b", "--", "--prompt", "--prompt"],
        ["generate", "--input", "my rows.txt", "--threads", 1, "--threads", 2],
    ],
)
def test_a_sound_command_line_gets_none(notes, arguments):
    assert notes(*arguments) == []


def test_an_answer_that_was_cut_off(run, engine):
    one, two = engine.generate(["One", "Two"], max_new_tokens=2)
    code, out, err = run("One")
    assert (code, out) == (0, f"{one.text}\n") and err.startswith("The answer was cut off")
    assert "--max-new-tokens 2" in err
    assert run("One", "Two", "--stop-token-ids", two.token_ids[1]).err.startswith("1 of 2 answers was cut off")
    assert run("One", "--stop-token-ids", one.token_ids[1]).err == run("One", "--ignore-eos").err == ""


def test_an_empty_answer_suggests_chat_only_where_it_could_help(run, model, tmp_path, monkeypatch):
    at_once = ("--logit-bias", "2=100", "--stop-token-ids", 2)
    assert run("Hi", *at_once)[:2] == (0, "\n") and "give --chat" in run("Hi", *at_once).err
    assert "2 answers are empty" in run("Hi", "Ho", "--output", "out.jsonl", *at_once).err
    assert run("Hi", "--chat", *at_once) == (0, "\n", "")
    monkeypatch.undo()
    base = shutil.copytree(model, tmp_path / "base", ignore=shutil.ignore_patterns("tokenizer_config.json"))
    assert run_command("generate", "Hi", "--model", base, *at_once) == (0, "\n", "")


def test_an_unknown_role(run, engine, tmp_path, recwarn):
    messages = [{"role": "human", "content": "Hi"}]
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    assert_refused(run("--input", "in.jsonl", "--chat"), "'human'", "'user'")
    engine.chat_prompt([{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert not recwarn
    with pytest.warns(UserWarning, match="role 'human'.*user, assistant"):
        engine.chat_prompt(messages)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.csv", "id,Question,answer\n1,Why?,So\n"),
        ("in.csv", "Survey of May\nid;Question\n1;Why?\n"),
        ("in.csv", "Question\nWhy?\n"),
        ("in.jsonl", '{"id": 1, "Question": "Why?"}\n'),
    ],
)
@pytest.mark.parametrize("flags", [("--prompt-column", "qestion"), ("--template", "Q: {qestion}")])
def test_a_misspelt_column_gets_the_nearest(run, tmp_path, name, content, flags):
    (tmp_path / name).write_text(content)
    assert_refused(run("--input", name, *flags), "Did you mean 'Question'?")
    assert "Did you mean" not in run("--input", name, "--prompt-column", "xyz").err


def test_a_misspelt_query_column_gets_the_nearest():
    outcome = run_command(
        "rerank", "--input", "-", "--input-format", "csv", "--query-column", "qery", stdin=b"prompt,query\na,b\n"
    )
    assert_refused(outcome, "Did you mean 'query'?")


@pytest.mark.parametrize("name", ["in.bin", "in.csv", "in.jsonl", "-"])
def test_a_binary_file_gets_one_refusal(model, tmp_path, name):
    random_image(0).save(tmp_path / "image", "JPEG")
    noise = random.Random(0).randbytes(100_000)
    files = {
        b"some text\n" + noise: "binary file",
        noise[:600]: "binary file",
        (model / "model.safetensors").read_bytes()[:200_000]: "--input-encoding",
        (tmp_path / "image").read_bytes(): "paddle-infer caption",
    }
    for content, word in files.items():
        (tmp_path / name).write_bytes(content)
        assert_refused(
            run_command("generate", "--input", name if name == "-" else tmp_path / name, stdin=content), word
        )


@pytest.mark.parametrize(
    ("content", "good"),
    [(b"One\nTwo\n" + bytes(4096), 2), (b"a\x01b\x02c\x03d\x1f\n" * 9, 9), (b"One\n\0\1\2\3\xff\nTwo\n", 2)],
)
def test_text_with_control_characters_is_not_binary(tmp_path, content, good):
    (tmp_path / "in.txt").write_bytes(content)
    assert sum(not row.error for row in PromptFile(str(tmp_path / "in.txt")).rows()) == good


@pytest.mark.parametrize(
    ("url", "remedy"),
    [
        ("https://huggingface.co/Qwen/Qwen3-0.6B", "Give Qwen/Qwen3-0.6B."),
        ("huggingface.co/Qwen/Qwen3-0.6B/?library=transformers#usage", "Give Qwen/Qwen3-0.6B."),
        ("https://huggingface.co/gpt2/tree/main", "Give gpt2."),
        ("https://hf.co/a/b/blob/v1.0/config.json", "Give a/b, with the revision v1.0."),
        ("https://huggingface.co/a/b/tree/refs%2Fpr%2F3", "Give a/b, with the revision refs/pr/3."),
        ("https://huggingface.co/a/b/resolve/main/q4/b.gguf?download=true", "Give a/b/q4/b.gguf."),
        ("hf.co/a/b:Q4_K_M", "Give a/b:Q4_K_M."),
        ("https://huggingface.co/datasets/squad", "such as owner/model"),
        ("https://models.example/b.gguf", "Download the model"),
    ],
)
def test_a_pasted_url_gets_the_models_name(url, remedy):
    assert_refused(run_command("generate", "Hi", "--model", url), url, remedy)


def test_a_url_as_an_image_or_an_input():
    assert_refused(run_command("caption", "https://photos.example/cat.png"), "is a URL", "Download the image")
    assert_refused(run_command("generate", "--input", "https://rows.example/in.csv"), "is a URL", "Download the file")
