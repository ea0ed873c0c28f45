"""A resume notices whatever can change an answer, and nothing else."""

import inspect
import io
import os
import shutil
from pathlib import Path

import pytest

from paddle_infer import CheckpointError, Engine, SamplingParams
from paddle_infer.cli.caption import caption
from paddle_infer.cli.classify import classify
from paddle_infer.cli.embed import embed
from paddle_infer.cli.generate import generate
from paddle_infer.cli.rerank import rerank
from paddle_infer.engine.factory import EngineFactory
from paddle_infer.jobs.outputs.checksums import model_checksums
from paddle_infer.jobs.outputs.run_settings import answer_settings, difference, run_settings
from paddle_infer.options import EngineOptions
from tests.support.checkpoints import save_tiny
from tests.support.vision import build


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds")
    model, _ = build("idefics3", root / "vision")
    shutil.copytree(root / "vision", root / "sharded", ignore=shutil.ignore_patterns("*.safetensors"))
    model.save_pretrained(root / "sharded", max_shard_size=sum(each.nbytes for each in model.parameters()) // 2)
    save_tiny(root / "bare", "llama")
    Engine.from_pretrained(root / "vision").export(root / "export")
    return root


def settings_of(folder, **options):
    return run_settings(EngineFactory(str(folder), EngineOptions(**options)), {})


def files_looked_for(folder, monkeypatch):
    """Those that loading opens, or asks about and does not find."""
    paths = set()

    def watched(function):
        def call(path, *arguments, **options):
            if isinstance(path, str | Path):
                paths.add(Path(path))
            return function(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch:
        for module, name in ((os, "stat"), (os, "lstat"), (os, "open"), (io, "open")):
            patch.setattr(module, name, watched(getattr(module, name)))
        patch.setattr("builtins.open", io.open)
        Engine.from_pretrained(folder)
    inside = {path for path in paths if folder in path.parents}
    return sorted(inside - {parent for path in inside for parent in path.parents})


@pytest.mark.parametrize("kind", ["bare", "vision", "sharded", "export"])
def test_every_file_that_the_loader_looks_for_counts(folders, tmp_path, monkeypatch, kind):
    """If this fails for a new kind of file, add its name to `checkpoint.folder.SMALL_FILES`."""
    folder = shutil.copytree(folders / kind, tmp_path / "model")
    paths, before, unnoticed = files_looked_for(folder, monkeypatch), model_checksums(folder), []
    assert folder / "tokenizer.json" in paths and any(path.suffix in (".safetensors", ".pdiparams") for path in paths)
    for path in paths:
        content = path.read_bytes() if path.exists() else None
        path.parent.mkdir(exist_ok=True)
        path.write_bytes((content or b"{}") + b" ")
        try:
            unnoticed += [path.name] * (model_checksums(folder) == before)
        except CheckpointError:
            assert content is None  # Such as an empty manifest, which stops the run too.
        path.unlink() if content is None else path.write_bytes(content)
    assert unnoticed == []


def test_other_files_and_another_name_do_not_count(folders, tmp_path):
    for kind in ("vision", "export"):
        folder = shutil.copytree(folders / kind, tmp_path / f"renamed-{kind}")
        for name in ("README.md", "out.jsonl.partial", "output.json", "stray.safetensors", "pytorch_model.bin"):
            (folder / name).write_text("{}")
        assert difference(settings_of(folders / kind), settings_of(folder)) is None


def test_one_bit_of_the_weights_in_use_counts(folders, tmp_path):
    shutil.copy(folders / "bare" / "config.json", tmp_path)
    (tmp_path / "stray.safetensors").write_text("Not read")
    weights = bytearray(3 << 20)
    (tmp_path / "model_state.pdparams").write_bytes(weights)
    before = settings_of(tmp_path)
    weights[-5] = 1
    (tmp_path / "model_state.pdparams").write_bytes(weights)
    assert "(weights)" in difference(before, settings_of(tmp_path))


@pytest.mark.parametrize(
    ("name", "word"),
    [
        ("chat_template.jinja", "chat template"),
        ("tokenizer.json", "tokenizer"),
        ("generation_config.json", "EOS"),
        ("preprocessor_config.json", "preprocessing"),
    ],
)
def test_the_part_that_differs_is_named(folders, tmp_path, name, word):
    folder = shutil.copytree(folders / "vision", tmp_path / "vision")
    (folder / name).write_text("{}")
    assert word in difference(settings_of(folders / "vision"), settings_of(folder))


def test_rows_without_checksums_are_held_to_what_they_record(folders, tmp_path):
    folder = shutil.copytree(folders / "bare", tmp_path / "bare")
    released = {"model": settings_of(folder)["model"]}
    assert difference(released, settings_of(folder)) is None
    assert "--weights" in difference(released, settings_of(folder, weights="int8"))
    (folder / "config.json").write_text("{}")
    assert "--model" in difference(released, settings_of(folder))


def test_only_what_changes_an_answer_counts(folders):
    speed = {"backend": "portable", "device": "cpu", "threads": 1, "tensor_parallel": 2, "cache_bytes": 1 << 20}
    speed |= {"step_tokens": 7, "prefix_caching": False}
    assert settings_of(folders / "bare", **speed) == settings_of(folders / "bare")
    answers = {"weights": "int8", "max_tiles": 1, "special_tokens_in_messages": True}
    assert answer_settings(EngineOptions(**speed, **answers)) == answers
    assert answer_settings(SamplingParams(speculate=True, top_k=3, stop="a", n=1)) == {"top_k": 3, "stop": ("a",)}


def test_each_flag_of_a_command_is_accounted_for():
    """If a new one can change an answer, put it in its task's `settings`, and then list it here."""
    in_settings = {"factory", "generation", "prompting", "prompt", "task", "dpi"}
    in_settings |= {"labels", "options", "query", "query_column", "truncate"}
    in_each_row = {"prompts", "texts", "documents", "sources", "file", "pages"}
    without_effect = {"workers", "output", "table", "html", "context"}
    commands = (generate, classify, caption, embed, rerank)
    names = {name for command in commands for name in inspect.signature(command.__wrapped__).parameters}
    assert names == in_settings | in_each_row | without_effect
