"""Calibration from a checkpoint to an engine, an export and the command line."""

import json
import os
import shutil
import tempfile
from unittest import mock

import numpy as np
import pytest
import torch

from paddle_infer import CheckpointError, Engine, RequestError
from paddle_infer.calibration import samples
from paddle_infer.calibration.float_pass import FloatPass
from paddle_infer.calibration.threads import start_threads
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.run_settings import difference, run_settings
from paddle_infer.options import EngineOptions
from paddle_infer.processing.tokenizer import load_tokenizer
from paddle_infer.verification.passage import built_in_prose
from tests.support import vision
from tests.support.chat_tokenizers import save_tokenizer, trained
from tests.support.checkpoints import OPT_350M, edit_tensors, save_tiny
from tests.support.command import assert_refused, run_command
from tests.support.oracle import SMOLLM2, random_prompts, relative_error
from tests.support.paddleocr import save_paddleocr
from tests.support.private_network import private_network

TEXT = built_in_prose()[:600]
PROMPTS = random_prompts([60] * 8, vocab_size=100)


@pytest.fixture(scope="module", autouse=True)
def fewer_tokens():
    with mock.patch.object(samples, "TOKENS", 1024):
        yield


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Two ranks can share it between groups."""
    folder = tmp_path_factory.mktemp("llama")
    save_tiny(folder, "llama", vocab_size=300, hidden_size=56, num_attention_heads=4, head_dim=16)
    save_tokenizer(folder, trained("byte_level"))
    return folder


def logits(source, weights="int4", **options):
    return np.concatenate(Engine.from_pretrained(source, weights, **options).logits(PROMPTS))


def mean_kl(reference, other):
    reference, other = (torch.from_numpy(each).log_softmax(-1) for each in (reference, other))
    return float((reference.exp() * (reference - other)).sum(-1).mean())


def save_family(folder, family):
    if family == "paddleocr_vl":
        return save_paddleocr(folder)[0]
    if family in vision.FAMILIES:
        return vision.build(family, folder)[0]
    return save_tiny(folder, "opt", **OPT_350M) if family == "opt-350m" else save_tiny(folder, family)


@pytest.mark.parametrize("family", ["mistral", "phi", "opt-350m", "gemma3_text"])
def test_each_matrix_is_shown_with_the_inputs_that_transformers_gives_it(tmp_path, family):
    reference, expected, seen = save_family(tmp_path, family), {}, {}
    for name, module in reference.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head" and "project_out" not in name:
            module.register_forward_pre_hook(lambda it, given: expected.update({it: given[0].numpy()}))
    with torch.no_grad():
        reference(torch.tensor(PROMPTS[:2]))

    def keep(matrix, inputs):
        seen[matrix.target, matrix.layer] = matrix.values, inputs.copy()

    with start_threads(1) as threads:
        FloatPass(read_checkpoint(tmp_path)).run(PROMPTS[:2], keep, threads)
    assert len(expected) >= 12
    for module, inputs in expected.items():
        row = module.weight[0].detach().numpy()
        [found] = [given for values, given in seen.values() if any(np.array_equal(each, row) for each in values)]
        assert relative_error(found, inputs.reshape(found.shape)) < 1e-4


@pytest.mark.parametrize(
    ("family", "weights"),
    [
        ("phi", "int4"),
        ("opt-350m", "uint4"),
        ("gpt2", "int4"),
        ("paligemma2", "uint4"),
        ("idefics", "int4"),
        ("paddleocr_vl", "int4"),
    ],
)
def test_every_kind_of_decoder_comes_closer_to_float32(tmp_path, family, weights):
    save_family(tmp_path, family)
    reference = logits(tmp_path, "float32")
    plain, calibrated = logits(tmp_path, weights), logits(tmp_path, weights, calibration="auto")
    assert mean_kl(reference, calibrated) < mean_kl(reference, plain)


def test_the_result_depends_on_the_text_alone(folder, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT.replace("\n", "\r\n"), "utf-16")
    expected = logits(folder, calibration=[TEXT])
    assert np.array_equal(logits(folder, calibration=tmp_path / "text.txt", threads=2), expected)
    assert not np.array_equal(logits(folder, calibration=[TEXT[::-1]]), expected)
    assert np.array_equal(logits(folder, calibration="auto"), logits(folder, calibration="auto", threads=2))


def test_backends_and_ranks_hold_the_same_weights(folder):
    options = {"weights": "uint4", "backend": "portable", "calibration": [TEXT]}
    with private_network():
        assert relative_error(logits(folder, tensor_parallel=2, **options), logits(folder, **options)) < 1e-4


def test_ranks_that_would_cut_a_group_are_refused(tmp_path):
    save_tiny(tmp_path, "llama")
    with pytest.raises(RequestError, match="Lower tensor_parallel"):
        Engine.from_pretrained(tmp_path, "int4", calibration="auto", tensor_parallel=2)


def test_an_export_keeps_the_result_and_says_so(folder, tmp_path):
    export, flags = tmp_path / "export", ["--model", folder, "--weights", "uint4", "--calibration", "auto"]
    assert "calibrated" in run_command("export", *flags, "--output", export).err
    assert json.loads((export / "paddle_infer.json").read_text())["calibration"] == "auto"
    assert np.array_equal(logits(export, "auto"), logits(folder, "uint4", calibration="auto"))
    assert "calibration:     auto" in run_command("info", "--model", export).out
    verified = run_command("verify", *flags, "--export", export, "--tokens", 40)
    assert verified.code == 0 and "all weights are equal" in verified.out and " 0 skipped" in verified.out, verified
    assert_refused(run_command("verify", "--model", folder, "--export", export), "--calibration auto")
    for command in ("info", "verify"):
        assert_refused(run_command(command, *flags[2:], "--model", export), "is an export")


def test_a_resume_knows_a_file_by_its_contents(folder, tmp_path):
    def settings(name, text):
        (tmp_path / name).write_text(text)
        return run_settings(EngineFactory(str(folder), EngineOptions("int4", calibration=tmp_path / name)), {})

    first = settings("a.txt", TEXT)
    assert TEXT[:20] not in json.dumps(first)
    assert difference(first, settings("b.txt", TEXT)) is None
    assert "--calibration" in difference(first, settings("a.txt", TEXT + "."))


def test_a_long_text_is_sampled_all_over(folder, monkeypatch):
    monkeypatch.setattr(samples, "TOKENS", 4096)
    tokenizer = load_tokenizer(folder)
    chosen = samples.text_samples("".join(f" {n}" for n in range(10_000, 99_999)), tokenizer, 512, 300)
    numbers = [int(tokenizer.decode(sample).split()[1]) for sample in chosen]
    assert [len(sample) for sample in chosen] == [128] * 32
    assert max(numbers) - min(numbers) > 45_000


@pytest.mark.parametrize(
    ("weights", "calibration", "message"),
    [
        ("auto", "auto", "int4 or uint4"),
        ("int8", [TEXT], "int4 or uint4"),
        ("int4", [], "is empty"),
        ("int4", ["", " \n"], "is empty"),
        ("int4", ["Hello there."], "too short"),
        ("int4", "", "must be 'auto'"),
        ("int4", True, "must be 'auto'"),
        ("int4", [[1, 2]], "list of strings"),
        ("int4", TEXT, "list of strings"),
        ("int4", "missing.txt", "No such file"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_options_are_refused(folder, weights, calibration, message):
    with pytest.raises(RequestError, match=message):
        Engine.from_pretrained(folder, weights, calibration=calibration)


@pytest.mark.parametrize(
    ("content", "words"), [(b"", "is empty"), (b"\x89PNG\r\n\x1a\n" * 99, "UTF-8"), (b"text\0" * 99, "not text")]
)
def test_bad_files_are_refused_before_the_model_is_looked_for(tmp_path, content, words):
    (tmp_path / "text").write_bytes(content)
    flags = ["--model", tmp_path / "absent", "--weights", "int4", "--calibration", tmp_path / "text"]
    assert_refused(run_command("generate", *flags, "Hello"), words, tmp_path / "text")


def test_a_text_needs_a_tokenizer(tiny_folder):
    with pytest.raises(RequestError, match="no tokenizer"):
        Engine.from_pretrained(tiny_folder, "int4", calibration=[TEXT])


@pytest.mark.parametrize(("value", "message"), [(np.nan, "non-finite"), (1e6, "too large")])
def test_a_bad_tensor_is_named_and_no_files_are_left(folder, tmp_path, monkeypatch, value, message):
    key, damaged = "model.layers.1.mlp.down_proj.weight", shutil.copytree(folder, tmp_path / "model")
    edit_tensors(damaged, lambda tensors: tensors | {key: torch.full_like(tensors[key], value)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(CheckpointError, match=f"down_proj.*{message}"):
        Engine.from_pretrained(damaged, "int4", calibration=[TEXT])
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.skipif(not os.environ.get("PADDLE_INFER_TEST_LARGE"), reason="set PADDLE_INFER_TEST_LARGE=1: minutes")
@pytest.mark.parametrize(("weights", "limit"), [("int4", 0.10), ("uint4", 0.06)])
def test_smollm2_meets_its_targets(smollm2, monkeypatch, weights, limit):
    monkeypatch.setattr(samples, "TOKENS", 4096)
    engine = Engine.from_pretrained(SMOLLM2, weights, calibration="auto", threads=2)
    assert mean_kl(smollm2.logits(built_in_prose())[0], engine.logits(built_in_prose())[0]) <= limit
