"""--version, `info`, the usual spellings, the top tokens' text and --generation-config."""

import json
import platform
import shutil
from unittest import mock

import numpy as np
import pytest
import tokenizers

from paddle_infer import Engine, RequestError, __version__
from paddle_infer.jobs.worklists.prompts import PromptWorklist
from tests.support.command import assert_refused, run_command

SAMPLING = {"temperature": 1.7, "top_k": 7, "repetition_penalty": 1.5}


@pytest.fixture
def run(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: run_command("generate", "--model", model, "--max-new-tokens", 4, *flags)


def killed_after_one_row():
    add = PromptWorklist.add

    def add_and_fail(*arguments):
        add(*arguments)
        raise RequestError("Killed.")

    return mock.patch.object(PromptWorklist, "add", add_and_fail)


def test_version():
    assert run_command("--version") == (0, f"paddle-infer {__version__}\n", "")


def test_info_has_the_versions_and_the_settings_but_no_key(monkeypatch):
    for name, value in {"HF_HUB_OFFLINE": "1", "PADDLE_INFER_API_KEY": "sesame", "HF_TOKEN": "sesame"}.items():
        monkeypatch.setenv(name, value)
    code, out, _ = run_command("info")
    facts = (__version__, platform.python_version(), platform.platform(), f"numpy {np.__version__}", "HF_HUB_OFFLINE=1")
    assert code == 0 and all(fact in out for fact in (*facts, "processor:", "GiB")) and "sesame" not in out


@pytest.mark.parametrize("command", ["generate Hi", "serve --port 0", "info"])
@pytest.mark.parametrize(("short", "weights"), [("bf16", "bfloat16"), ("fp16", "float16")])
def test_other_libraries_spellings_reach_the_engine(command, short, weights):
    with mock.patch.object(Engine, "from_pretrained", side_effect=RequestError("Far enough.")) as load:
        assert_refused(run_command(*command.split(), "--model", "a/b", "--weights", short, "--device", "cuda:0"), "Far")
    assert {"weights": weights, "device": "gpu:0"}.items() <= load.call_args.kwargs.items()


def test_a_dash_is_stdout(run, tmp_path, capfd):
    assert run("One", "Two", "--output", "./-", "--table", "out.csv").code == 0
    lines, table = (tmp_path / "-").read_text(), (tmp_path / "out.csv").read_text()
    for file in tmp_path.iterdir():
        file.unlink()
    for flag, expected in (("--output", lines), ("--table", table)):
        assert run("One", "Two", flag, "-")[:2] == (0, "")
        assert capfd.readouterr().out.replace("\r", "") == expected and not list(tmp_path.iterdir())
    assert_refused(run("One", "--output", "-", "--table", "-"), "overwrite each other")


def test_top_tokens_have_their_text(run, model, tmp_path):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Hi"}\n{"prompt": "Ho", "top_tokens": "mine"}\n')
    out = run("--input", "in.jsonl", "--top-logprobs", 3, "--n", 2, "--num-beams", 2).out
    first, second = map(json.loads, out.splitlines())
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    for each in (first, *first["candidates"]):
        assert each["top_tokens"] == [{id: tokenizer.decode([int(id)]) for id in top} for top in each["top_logprobs"]]
    assert second["top_tokens"] == "mine" and len(second["answer_top_tokens"]) == len(second["top_logprobs"])


def test_rows_from_before_top_tokens_are_resumed(run, tmp_path):
    flags = ("One", "Two", "--top-logprobs", 2, "--output", "out.jsonl")
    with killed_after_one_row():
        run(*flags)
    old = json.loads((partial := tmp_path / "out.jsonl.partial").read_text())
    del old["top_tokens"]
    partial.write_text(json.dumps(old) + "\n")
    assert "Resuming after prompt 1" in run(*flags, "--table", "out.csv").err
    first, second = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert first["top_logprobs"] == old["top_logprobs"] and second.keys() - first.keys() == {"top_tokens"}


def test_generation_config_sets_the_defaults_and_what_a_resume_must_match(run, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "generation_config.json").write_text(json.dumps(SAMPLING | {"do_sample": True}))
    own = ("Hi", "--model", copy, "--seed", 1)
    spelt = [each for name, value in SAMPLING.items() for each in (f"--{name.replace('_', '-')}", value)]
    sampled = run(*own, "--generation-config", "--n", 2, "--top-p", 0.9)
    assert sampled == run(*own, *spelt, "--n", 2, "--top-p", 0.9) and "no effect" not in sampled.err
    assert run(*own, "--generation-config", "--sampler", "greedy", "--repetition-penalty", 1) == run(*own)
    job = (*own, "Ho", "--generation-config", "--output", "out.jsonl")
    with killed_after_one_row():
        run(*job)
    assert_refused(run(*job, "--temperature", 0), "--temperature 1.7")
