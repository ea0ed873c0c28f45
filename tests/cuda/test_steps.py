"""--steps and --plans of tools/cuda_check: both on the emulation, the table on made-up times, and Torch's step."""

import os
import re
import subprocess
import sys

import pytest
import torch

from tests.cuda.emulated import build_check_program
from tests.support.oracle import random_model
from tools.cuda_check import __main__ as command
from tools.cuda_check.libraries import environment
from tools.cuda_check.step_report import report_steps, run_program
from tools.cuda_check.step_results import Card, Load, Memory, Results, Run, Shape, Step
from tools.cuda_check.step_table import table
from tools.cuda_check.torch_step import EPSILON, TorchModel

FORMATS = ["bfloat16", "int8", "int4", "uint4"]


@pytest.fixture(scope="module")
def program():
    return build_check_program()


def cells(text, shape, name):
    [row] = [row[2:] for line in text.splitlines() if (row := re.split(r"\s{2,}", line))[:2] == [shape, name]]
    return row


def test_whole_steps_match_the_cpu_ops(program):
    results = Results()
    status, lines = run_program(program, [], results)
    assert status == 0 and not any("warning" in line for line in lines), lines
    assert {shape: list(runs) for shape, runs in results.runs.items()} == {"tiny": FORMATS, "tiny-phi": FORMATS}
    assert sum(line.startswith("skipped 8B") for line in lines) == len(FORMATS)
    for run in (run for runs in results.runs.values() for run in runs.values()):
        assert {load.decodes for load in run.steps} == {True, False}
        assert all(step.error > 0 and step.seconds is None for step in run.steps.values())
        assert run.memory.graphs == sum(load.decodes for load in run.steps)
    assert cells(table(results), "tiny", "int4 / bfloat16") == ["-"] * len(results.loads())

    # One row's least work is to read each weight and each cached number, and to multiply and add it for each head.
    shape, (load, step) = results.shapes["tiny"], next(iter(results.runs["tiny"]["bfloat16"].steps.items()))
    model = TorchModel(shape, "cpu", torch.float32)
    weights = model.head.numel() + sum(matrix.numel() for layer in model.layers for matrix in layer)
    cached = sum(cache.numel() for cache in model.random_caches(1, load.past + 1))
    assert step.bytes == 2 * (weights + cached)
    assert step.operations == 2 * (weights + cached * shape.heads // shape.kv_heads)


def test_every_plan_matches_the_plain_way_and_one_is_chosen(program):
    result = subprocess.run([program, "--plans", "tiny"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "tiny-phi" not in result.stdout
    contests = dict(re.findall(r"^(tiny .*)\n((?:  \w.*\n)+)", result.stdout, re.MULTILINE))
    assert {title.split()[1] for title in contests} == {"int8", "int4", "uint4", "attention,"}
    for title, plans in contests.items():
        assert plans.count("<") == 1 and plans.count("\n") > 1, title
    assert {bool(re.search("dense .*<", plans)) for plans in contests.values()} == {True, False}


@pytest.mark.parametrize(("word", "complaint"), [("9B", "neither a shape"), ("8B", "too little free memory")])
def test_words_that_leave_nothing_to_run_are_refused(program, capsys, word, complaint):
    assert report_steps(program, [word]) == 2
    assert complaint in capsys.readouterr().out


@pytest.mark.parametrize(("ending", "status"), [("sys.exit(1)", 1), ("os.kill(os.getpid(), 9)", 2)])
def test_failures_and_warnings_follow_the_table(tmp_path, capsys, ending, status):
    output = """A card
{"kind": "card", "memory_bytes": 1000, "bandwidth": null, "rate": null}
paddle-infer: warning: On a card, a kernel disagrees
FAILED: 1B int8
{"kind": "step", "shape": "1B", "format": "int8", "sequences": 1, "past": 512, "tokens": 1, "error": null, \
"seconds": 0.002, "bytes": 1, "operations": 1}
{"kind": "st"""
    program = tmp_path / "program"
    program.write_text(f"#!{sys.executable}\nimport os, sys\nos.write(1, {output.encode()!r})\n{ending}\n")
    program.chmod(0o755)
    assert report_steps(program, []) == status
    report = capsys.readouterr().out.split("Milliseconds")[1]
    assert cells(report, "1B", "int8") == ["2.00", "NaN"]
    assert "a kernel disagrees" in report and "FAILED: 1B int8" in report and "No fast kernel" not in report


def test_the_table_marks_the_targets_that_are_missed():
    loads = [Load(16, 512, 1), Load(64, 512, 1), Load(128, 512, 1), Load(1, 0, 512)]

    def run(milliseconds, workspace_bytes=10e6):
        steps = [Step(0.01 * i, time / 1e3, 3e9, 1e12 * i) for i, time in enumerate(milliseconds)]
        return Run(dict(zip(loads, steps, strict=True)), Memory(3, 30e6, workspace_bytes))

    runs = {"bfloat16": run([8, 10, 12, 20]), "int8": run([5, 11, 15, 30]), "int4": run([5, 9, 15, 30], 30e6)}
    runs["uint4"] = run([4.5, 9, 15, 30])
    of_torch = dict(zip(loads, [0.010, 0.0105, 0.018, 0.019], strict=True))
    text = table(Results(Card(1e9, 2e12, 1e15), {}, {"8B": runs, "1B": runs}, {"8B": of_torch, "1B": of_torch}))
    assert cells(text, "8B", "bfloat16") == ["8.00", "10.00", "12.00", "20.00", "3.0%", "3", "30 MB", "10 MB", "4.0%"]
    assert cells(text, "8B", "int4")[-1] == "6.0%!"
    assert cells(text, "8B", "limit, int8") == ["1.50", "1.50", "2.00", "3.00"]
    assert cells(text, "8B", "bfloat16 / Torch") == ["1.25", "1.05!", "1.50", "0.95!"]
    assert cells(text, "1B", "bfloat16 / Torch") == ["1.25", "1.05!", "1.50", "0.95"]
    assert cells(text, "8B", "int8 / bfloat16") == ["1.60", "0.91!", "0.80", "0.67"]
    assert cells(text, "8B", "int4 / bfloat16") == ["1.60!", "1.11", "0.80", "0.67"]
    assert cells(text, "8B", "uint4 / bfloat16") == ["1.78!", "1.11", "0.80", "0.67"]
    assert cells(text, "1B", "int4 / bfloat16") == ["1.60", "1.11", "0.80", "0.67"]


@pytest.mark.parametrize("like_phi", [False, True], ids=["llama", "phi"])
@torch.no_grad()
def test_the_torch_step_is_that_of_transformers(like_phi):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"intermediate_size": 48, "vocab_size": 50, "layer_norm_eps" if like_phi else "rms_norm_eps": EPSILON}
    reference = random_model("phi" if like_phi else "llama", **sizes)
    for name, parameter in reference.named_parameters():
        if parameter.ndim == 1:
            parameter.fill_(name.endswith("weight"))
    model = TorchModel(Shape("", 2, 32, 4, 2, 48, 50, like_phi), "cpu", torch.float32)
    model.head.copy_(reference.lm_head.weight)
    for ours, theirs in zip(model.layers, reference.model.layers, strict=True):
        attention, mlp = theirs.self_attn, theirs.mlp
        parts = [[attention.q_proj, attention.k_proj, attention.v_proj]]
        if like_phi:
            parts += [[attention.dense], [mlp.fc1], [mlp.fc2]]
        else:
            parts += [[attention.o_proj], [mlp.gate_proj, mlp.up_proj], [mlp.down_proj]]
        for matrix, linears in zip(ours, parts, strict=True):
            matrix.copy_(torch.cat([linear.weight for linear in linears]))

    hidden = torch.randn(3, 8, 32, generator=torch.Generator().manual_seed(0))
    ones = torch.ones(3, 8, dtype=torch.long)
    # Rotary does nothing at position 0.
    expected = reference(inputs_embeds=hidden, attention_mask=ones, position_ids=0 * ones).logits
    caches = model.random_caches(3, 8)
    prefilled = model.step(hidden[:, :7], [cache[:, :, :, :7] for cache in caches])
    torch.testing.assert_close(prefilled, expected[:, 6], atol=1e-4, rtol=0)
    torch.testing.assert_close(model.step(hidden[:, 7:], caches), expected[:, 7], atol=1e-4, rtol=0)


def test_a_wheels_cublas_comes_after_the_users_folders(tmp_path, monkeypatch):
    folder = tmp_path / "nvidia" / "cu13" / "lib"
    folder.mkdir(parents=True)
    (folder / "libcublas.so.13").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    assert environment()["LD_LIBRARY_PATH"] == str(folder)
    monkeypatch.setenv("LD_LIBRARY_PATH", "/mine")
    assert environment()["LD_LIBRARY_PATH"] == f"/mine{os.pathsep}{folder}"


def test_no_build_runs_the_program_that_is_there(program, tmp_path, monkeypatch, capfd):
    monkeypatch.delattr(command, "build_program")
    monkeypatch.setattr(command, "PROGRAM", tmp_path / "cuda-check")
    assert command.main(["--no-build", "--list"]) == 2
    assert "--build-only" in capfd.readouterr().err
    command.PROGRAM.symlink_to(program)
    assert command.main(["--no-build", "--checks", "--list"]) == 0
    assert {line.split()[0] for line in capfd.readouterr().out.splitlines()} == {"check"}
