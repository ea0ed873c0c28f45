"""The commands give what the Python interface gives."""

import json
import shutil

import pytest

from paddle_infer import Engine, NumericalError, RequestError, SamplingParams
from tests.support.checkpoints import edit_tensors
from tests.support.command import assert_refused, run_command

SHORT = SamplingParams(max_new_tokens=6)


@pytest.fixture(scope="module")
def engine(model):
    return Engine.from_pretrained(model)


@pytest.fixture
def run(model):
    return lambda name, *flags, **options: run_command(name, "--model", model, "--max-new-tokens", 6, *flags, **options)


def user(text):
    return {"role": "user", "content": text}


def write_rows(path, *rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def test_the_default_model_answers():
    outcome = run_command("generate", "--chat", "What is the capital of France?", "--max-new-tokens", 12)
    assert (outcome.code, outcome.err) == (0, "") and "Paris" in outcome.out


def test_several_prompts_are_labelled(run, engine):
    one, two = engine.generate(["One", "Two é"], SHORT)
    assert run("generate", "One", "Two é")[:2] == (0, f">>> One\n{one.text}\n\n>>> Two é\n{two.text}\n\n")


@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        ("--sampler nucleus(0.9,t=0.8) --seed 3", {"top_p": 0.9, "temperature": 0.8, "seed": 3}),
        ("--temperature 2 --top-k 9 --min-p 0.1 --seed 0", {"temperature": 2, "top_k": 9, "min_p": 0.1, "seed": 0}),
        ("--temperature 1 --top-p 0.2 --best-of 3 --seed 1", {"temperature": 1, "top_p": 0.2, "best_of": 3, "seed": 1}),
        ("--num-beams 3 --length-penalty 1", {"num_beams": 3, "length_penalty": 1}),
        ("--repetition-penalty 0.01 --presence-penalty 1", {"repetition_penalty": 0.01, "presence_penalty": 1}),
        ("--frequency-penalty -9 --ignore-eos", {"frequency_penalty": -9, "ignore_eos": True}),
        ("--stop e --stop a --stop-token-ids 5", {"stop": ["e", "a"], "stop_token_ids": [5]}),
        ("--speculate --cache-bytes 1.5M --step-tokens 2 --no-prefix-caching --threads 1", {}),
    ],
)
def test_flags(run, engine, flags, fields):
    [expected] = engine.generate(["Once upon a time"], SamplingParams(max_new_tokens=6, **fields))
    code, out, err = run("generate", "Once upon a time", *flags.split())
    assert (code, out) == (0, expected.text + "\n")
    assert err.count("\n") == ("cut off" in err) == (expected.finish_reason == "length" and "ignore_eos" not in fields)


def test_logprobs_and_candidates_come_as_json(run, engine):
    row = json.loads(run("generate", "Hi", "--logprobs", "--top-logprobs", 2, "--n", 2, "--num-beams", 2).out)
    [result] = engine.generate(["Hi"], SamplingParams(max_new_tokens=6, logprobs=True, n=2, num_beams=2))
    assert [each["token_ids"] for each in row["candidates"]] == [each.token_ids for each in result.candidates]
    assert row["logprobs"] == pytest.approx(result.logprobs)
    assert [len(step) for step in row["top_logprobs"]] == [2] * len(result.token_ids)


def test_bad_rows_fail_alone(run, engine, tmp_path):
    rows = [{"prompt": "Hi", "id": 7, "text": "mine"}, {"prompt": ""}, [1], {"prompt": [5, 6]}, {"prompt": [-1]}]
    outcome = run("generate", "--input", write_rows(tmp_path / "in.jsonl", *rows), "--output", tmp_path / "out.jsonl")
    assert (outcome.code, outcome.out, outcome.err.count("error: Prompt")) == (1, "", 3)
    written = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    text, ids = engine.generate(["Hi", [5, 6]], SHORT)
    assert written[0] == {"prompt": "Hi", "id": 7, "input_text": "mine", "text": text.text, "finish_reason": "length"}
    assert written[3]["text"] == ids.text
    assert ["error" in row for row in written] == [False, True, True, False, True]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_prompt_file_saved_on_windows(run, tmp_path, encoding):
    (tmp_path / "in.txt").write_text("Café\n\nTwo", encoding, newline="\r\n")
    assert run("generate", "--input", tmp_path / "in.txt")[:2] == run("generate", "Café", "Two")[:2]


def test_without_a_tokenizer_ids_are_shown(tiny_folder, tmp_path):
    [expected] = Engine.from_pretrained(tiny_folder).generate([[5, 6]])
    rows = write_rows(tmp_path / "in.jsonl", {"prompt": [5, 6]})
    assert run_command("generate", "--model", tiny_folder, "--input", rows)[:2] == (0, f"{expected.token_ids}\n")
    assert_refused(run_command("generate", "--model", tiny_folder, "Hi"), "no tokenizer")
    assert_refused(run_command("chat", "--model", tiny_folder), "no tokenizer")


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("", ["empty"]), ([], ["empty"]), ([49152], ["49152", "range"]), ([5] * 129, [129, 128]), ("\udce9", ["Unicode"])],
)
def test_bad_prompt(run, engine, tmp_path, prompt, words):
    with pytest.raises(RequestError) as raised:
        engine.generate([prompt])
    rows = write_rows(tmp_path / "in.jsonl", {"prompt": prompt})
    assert_refused(run("generate", "--input", rows), raised.value, *words)


@pytest.mark.parametrize("backend", ["cpu", "portable"])
def test_non_finite_logits(model, tmp_path, backend):
    folder = shutil.copytree(model, tmp_path / "model")
    huge = ("model.norm.weight", "lm_head.weight")
    edit_tensors(folder, lambda state: state | {key: state[key] * 1e30 for key in huge})
    with pytest.raises(NumericalError, match="finite"):
        Engine.from_pretrained(folder, backend=backend).generate(["Hi"])
    flags = ("--model", folder, "--backend", backend)
    assert_refused(run_command("generate", "Hi", *flags), "finite")
    assert_refused(run_command("export", *flags, "--output", tmp_path / "export"), "finite")


@pytest.mark.parametrize(
    ("flags", "word"),
    [
        ("", "no prompt"),
        ("Hi --weights fp8", "int4"),
        ("Hi --backend cuda --device gpu:99", "GPU"),
        ("Hi --device tpu", "gpu:N"),
        ("Hi --threads 0", "threads"),
        ("Hi --temperature nan", "temperature"),
        ("Hi --sampler warm", "nucleus"),
        ("Hi --sampler greedy --temperature 1", "one place"),
        ("Hi --cache-bytes lots", "512M"),
        ("Hi --cache-bytes 1", "at least"),
        ("--input absent.txt", "absent.txt"),
        ("--input .", "Cannot read"),
        ("--input empty.txt", "no prompts"),
        ("--input in.txt --output in.txt", "overwrite"),
        ("Hi --output .", "folder"),
        ("Hi --output absent/out.jsonl", "Cannot write"),
        ("Hi --output in.txt --model ./absent", "no folder"),
        pytest.param("--input " + "x" * 300, "Cannot read", id="long input"),
        pytest.param("--input in.txt --output " + "x" * 300, "Cannot write", id="long output"),
    ],
)
def test_bad_flags_change_no_file(run, tmp_path, monkeypatch, flags, word):
    monkeypatch.chdir(tmp_path)
    files = {"in.txt": "Hi\n", "empty.txt": "\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert_refused(run("generate", *flags.split()), word)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize("command", ["generate Hi", "chat", "export --output out", "verify", "info"])
def test_a_gpu_that_is_not_there_is_refused(model, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    outcome = run_command(*command.split(), "--model", model, "--device", "gpu:99")
    assert_refused(outcome, "'gpu:99' needs a GPU", "use the device 'cpu'")


def test_chat_remembers_until_it_is_reset(run, engine):
    opening = [{"role": "system", "content": "Be brief."}, user("Hi")]
    first = engine.chat(opening, SHORT).text
    second = engine.chat([*opening, {"role": "assistant", "content": first}, user("More")], SHORT).text
    outcome = run("chat", "--system", "Be brief.", stdin=b"Hi\n\nMore\r\n/reset\nHi\n/exit\nUnread\n")
    assert (outcome.code, outcome.out) == (0, f"{first}\n{second}\n{first}\n")


def test_chat_outlives_bad_lines(run, engine):
    outcome = run("chat", stdin=b"caf\xe9\n" + b"word " * 200 + b"\nHi\n")
    assert (outcome.code, outcome.out) == (1, engine.chat([user("Hi")], SHORT).text + "\n")
    assert "Unicode" in outcome.err and "context holds 128" in outcome.err


def test_info(model):
    def facts(*flags):
        return dict(map(str.strip, line.split(":", 1)) for line in run_command("info", *flags).out.splitlines())

    plain = facts("--threads", 3)
    assert (plain["backend"], plain["threads"]) == ("cpu", "3")
    assert plain["instruction set"] in plain["supported sets"]
    loaded = facts("--model", model, "--backend", "portable")
    assert (loaded["backend"], loaded["model"], loaded["context"]) == ("portable", "llama, checkpoint", "128 tokens")
    assert_refused(run_command("info", "--weights", "fp8"), "fp8")


def test_an_export_takes_its_tokenizer_and_template_along(run, model, tmp_path):
    assert run_command("export", "--model", model, "--weights", "int8", "--output", tmp_path).code == 0
    expected = run("generate", "--chat", "Hi", "--weights", "int8")
    assert expected.code == 0 and run("generate", "--chat", "Hi", "--model", tmp_path) == expected


def test_a_model_that_knows_no_turns_answers_each_message_alone(tiny_t5):
    outcome = run_command("chat", "--model", tiny_t5[0], "--max-new-tokens", 3, stdin=b"a cat\na dog\na cat\n")
    first, _, third = outcome.out.splitlines()
    assert outcome.code == 0 and first == third and "without the earlier ones" in outcome.err
