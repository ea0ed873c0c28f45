import errno
import json
import re
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

from paddle_infer import CheckpointError, Engine, ExportError, Prompt, RequestError, SamplingParams
from paddle_infer.ops.host import as_array
from paddle_infer.runtime.export import writing as export
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.specs import WEIGHT_FORMATS, WHOLE
from tests.support.checkpoints import ABSENT, OPT_350M, edit_json, save_tiny
from tests.support.command import ROOT, assert_refused, run_command, run_python
from tests.support.oracle import random_prompts, reference_greedy

PARAMS = SamplingParams(max_new_tokens=5, ignore_eos=True)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("backend", ["cpu", "portable"])
@pytest.mark.parametrize(
    ("family", "options", "weights"),
    [
        *(("llama", {}, weights) for weights in WEIGHT_FORMATS),
        ("mistral", {}, "float32"),
        ("gpt2", {}, "int4"),
        ("opt", {}, "float16"),
        ("opt", OPT_350M, "int8"),
        ("phi", {"qk_layernorm": True}, "float32"),
    ],
    ids=str,
)
def test_exported_equals_dynamic_after_a_move(tmp_path, family, options, weights, backend):
    width = save_tiny(tmp_path / "checkpoint", family, **options).get_input_embeddings().weight.shape[1]
    dynamic = Engine.from_pretrained(tmp_path / "checkpoint", weights, backend)
    dynamic.export(tmp_path / "new" / "export")
    shutil.rmtree(tmp_path / "checkpoint")
    static = Engine.from_pretrained((tmp_path / "new" / "export").rename(tmp_path / "modèle 模型 v1.2"))
    assert (static.info.exported, static.info.weights, static.info.backend) == (True, weights, backend)
    check_agreement(tmp_path / "modèle 模型 v1.2", manifest := read_manifest(tmp_path / "modèle 模型 v1.2"), WHOLE)
    assert manifest.card == dynamic._runner.card
    embeds = Prompt(embeds=np.random.default_rng(0).normal(size=(3, width)), token_ids=[4])
    for prompts in ([[7]], [*random_prompts([90, 1, 33, 64, 2]), embeds]):
        for actual, expected in zip(static.logits(prompts), dynamic.logits(prompts), strict=True):
            np.testing.assert_array_equal(actual, expected)
        assert static.generate(prompts, PARAMS) == dynamic.generate(prompts, PARAMS)


def test_the_documented_example_needs_only_paddle(tiny_folder, tiny_reference, tmp_path):
    Engine.from_pretrained(tiny_folder, backend="portable").export(tmp_path / "export")
    _, example = re.findall(r"```python\n(.*?)```", (ROOT / "docs/reference/programs.md").read_text(), re.DOTALL)
    (tmp_path / "greedy.py").write_text(example + "assert 'paddle_infer' not in sys.modules\n")
    [prompt] = random_prompts([28])
    outcome = run_python("greedy.py", "export", *prompt, cwd=tmp_path)
    assert outcome.code == 0, outcome.err
    assert json.loads(outcome.out) == prompt + reference_greedy(tiny_reference, prompt, 8)


def test_an_export_replaces_an_export_even_while_it_runs(tiny_folder, exported):
    running = Engine.from_pretrained(exported)
    before = running.generate([[5]], PARAMS)
    (link := exported.with_name("link")).symlink_to(exported)
    Engine.from_pretrained(tiny_folder, "int8").export(link)
    assert Engine.from_pretrained(exported).info.weights == "int8"
    assert running.generate([[5]], PARAMS) == before
    assert sorted(exported.parent.iterdir()) == [exported, link]


def test_nothing_else_is_replaced(engine, tiny_folder, exported, tmp_path, monkeypatch):
    (exported / "notes.txt").write_text("mine")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    for path, cause in {
        exported: r"holds notes\.txt",
        exported / "notes.txt": "not an export",
        exported / "notes.txt" / "below": "Cannot write",
        tmp_path: "not an export",
        tmp_path / ("x" * 300): "Cannot write",
        Path(): "current one",
    }.items():
        with pytest.raises(ExportError, match=cause) as raised:
            engine.export(path)
        assert_refused(run_command("export", "--model", tiny_folder, "--output", path), raised.value)
    with pytest.raises(ExportError, match="None"):
        engine.export(None)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("fault", ["wrong logits", "cut-off weights", "full disk", "failed rename", "interrupt"])
def test_a_failed_export_keeps_the_old_one(tiny_folder, exported, monkeypatch, fault):
    save, forward, rename = export.save_program, PredictorRunner._forward, Path.rename

    def faulty_save(model, card, stem):
        save(model, card, stem)
        if fault == "cut-off weights":
            weights = stem.with_suffix(".pdiparams")
            weights.write_bytes(weights.read_bytes()[:1000])
        elif fault == "full disk":
            raise OSError(errno.ENOSPC, "No space left on device")
        elif fault == "interrupt":
            raise KeyboardInterrupt

    def faulty_rename(path, target):
        if path.name == "new":
            raise PermissionError(errno.EACCES, "Permission denied")
        return rename(path, target)

    monkeypatch.setattr(export, "save_program", faulty_save)
    if fault == "wrong logits":
        monkeypatch.setattr(PredictorRunner, "_forward", lambda *arguments: forward(*arguments) * 1.001)
    if fault == "failed rename":
        monkeypatch.setattr(Path, "rename", faulty_rename)
    before = contents(exported.parent)
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else ExportError):
        Engine.from_pretrained(tiny_folder, "int8").export(exported)
    assert contents(exported.parent) == before


def assert_does_not_load(folder, *words):
    with pytest.raises(CheckpointError) as raised:
        Engine.from_pretrained(folder)
    assert_refused(run_command("generate", "Hi", "--model", folder), raised.value, *words)


def test_a_newer_format_is_neither_read_nor_replaced(engine, exported):
    edit_json(exported / "paddle_infer.json", format_version=4, model=ABSENT)
    assert_does_not_load(exported, "version 4", "version 3", "Upgrade")
    with pytest.raises(ExportError, match="left alone"):
        engine.export(exported)


@pytest.mark.parametrize("name", ["model.json", "model.pdiparams", "paddle_infer.json"])
def test_a_cut_off_or_missing_file_is_named(exported, name):
    (exported / name).write_bytes((exported / name).read_bytes()[:-9])
    assert_does_not_load(exported, name, "cut off")
    (exported / name).unlink()
    assert_does_not_load(exported, name)


@pytest.mark.parametrize(
    "changes",
    [
        {"format_version": "1"},
        {"block_tokens": 16},
        {"files": 5},
        {"vocab_size": "211"},
        {"context_length": 0},
        {"eos_token_ids": [211]},
        {"backend": "tpu"},
        {"backend": "auto"},
        {"family": None},
        {"files": {}},
        {"files": {"model.json": 1, "model.pdiparams": 1, "../secret": 1}},
        {"checksums": {}},
        {"checksums": "none"},
        {"cache": {"layers": 2, "block_shape": [2], "dtype": "text"}},
    ],
    ids=str,
)
def test_a_damaged_manifest(exported, changes):
    path = exported / "paddle_infer.json"
    manifest = json.loads(path.read_text())
    edit_json(path, **changes if changes.keys() < manifest.keys() else {"model": manifest["model"] | changes})
    assert_does_not_load(exported, "paddle_infer.json is damaged")


def test_an_export_is_fixed(exported, tmp_path):
    for option in ({"weights": "int8"}, {"backend": "portable"}):
        with pytest.raises(RequestError, match="was exported with"):
            Engine.from_pretrained(exported, **option)
    with pytest.raises(ExportError, match="an export already"):
        Engine.from_pretrained(exported).export(tmp_path / "again")


def test_a_predictor_is_never_the_last_to_hold_numpys_memory(original):
    """If it were, dropping an exported model just after a step could deadlock."""
    runner = PredictorRunner(original, threads=1)
    ids = np.arange(4, dtype=np.int32)
    assert not np.shares_memory(as_array(*runner._as_inputs(ids)), ids)
    cache, order = runner.new_cache(1), []
    weakref.finalize(cache, order.append, "cache")
    weakref.finalize(runner._predictor, order.append, "predictor")
    del cache, runner
    assert order == ["predictor", "cache"]


def test_an_export_cannot_go_to_stdout(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_refused(run_command("export", "--model", tiny_folder, "--output", "-"), "cannot go to stdout")
    assert not any(tmp_path.iterdir())
