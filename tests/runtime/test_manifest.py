"""Programs are fed by name, and a manifest says all that its reader needs: old ones through `upgrade`."""

import json
import shutil
import sys
from collections import namedtuple
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine, Prompt, batch
from paddle_infer.models import loader
from paddle_infer.models.vision.paligemma import paligemma
from paddle_infer.preprocessing import CaptionSpec, Preprocessing, PromptSpec
from paddle_infer.runtime.export.manifest import read_manifest, write_manifest
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.specs import Shard
from tests.release.answers import assert_engine_answers
from tests.release.frozen_sets import exports
from tests.support.checkpoints import edit_json
from tests.support.vision import build

MANIFEST = "paddle_infer.json"
FROZEN = {export.folder.name: export for export in exports(lambda export: export.folder.parents[1].name == "263209c")}


def rewritten(name, folder):
    """A frozen export's files, under the manifest that is written today."""
    manifest = read_manifest(FROZEN[name].folder)
    shutil.copytree(FROZEN[name].folder, folder, ignore=shutil.ignore_patterns(MANIFEST))
    write_manifest(folder, manifest.card, manifest.ranks)
    return folder


def edit(folder, path, value):
    content = section = json.loads((folder / MANIFEST).read_text())
    *parents, name = path.split(".")
    for parent in parents:
        section = section[parent]
    section[name] = value
    (folder / MANIFEST).write_text(json.dumps(content))


@pytest.fixture
def folder(tmp_path):
    return rewritten("cpu-float16-idefics3", tmp_path / "export")


@pytest.fixture
def ninth_field(monkeypatch):
    old = batch.Step
    new = namedtuple("Step", [*old._fields, "rotary_positions"], defaults=[np.zeros((1, 3), np.int32)])
    for name, module in list(sys.modules.items()):
        if name.startswith("paddle_infer") and vars(module).get("Step") is old:
            monkeypatch.setattr(module, "Step", new)
    assert len(batch.pack_step([batch.Run([1], 0, [0], 1)], 4)) == len(old._fields) + 1


@pytest.mark.parametrize("name", [name for name, it in FROZEN.items() if it.backend != "cuda" and it.ranks == 1])
def test_a_ninth_field_in_step_breaks_no_frozen_export(ninth_field, name):
    assert_engine_answers(Engine.from_pretrained(FROZEN[name].folder, device="cpu"), FROZEN[name])


def test_a_ninth_field_in_step_gives_a_new_export_no_new_input(ninth_field, tmp_path):
    frozen = FROZEN["cpu-int4-llama-loop"]
    Engine.from_pretrained(frozen.folder.parents[1] / "checkpoint", backend="cpu").export(tmp_path, loop=True)
    check_agreement(tmp_path, manifest := read_manifest(tmp_path), Shard())
    assert manifest.programs == read_manifest(frozen.folder).programs


@pytest.mark.parametrize("name", FROZEN)
def test_an_upgraded_manifest_is_true_and_a_new_one_only_adds_to_it(tmp_path, name):
    old, new = FROZEN[name].folder, rewritten(name, tmp_path / "export")
    upgraded, written = read_manifest(old), read_manifest(new)
    check_agreement(old, upgraded, Shard(0, upgraded.ranks))
    assert replace(written, checksums=None) == replace(upgraded, checksums=None) and not written.is_edited
    content = json.loads((new / MANIFEST).read_text())
    assert all(content[key] == value for key, value in FROZEN[name].manifest.items() if key != "written_by")


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("requires", ["images", "experts"], "requires experts, which this release lacks. Upgrade"),
        ("programs.model.inputs", ["token_ids", "axes"], "takes axes, which this release lacks. Upgrade"),
        ("preprocessing.prompt.prefix", "x", "has preprocessing.prompt.prefix, which .* Upgrade"),
        ("model.eos_token_id", 2, "has model.eos_token_id, which .* remove it"),
        ("requires", "images", "damaged.*requires"),
        ("programs", {}, "damaged.*programs"),
        ("programs.model.inputs", ["cache", "token_ids"], "damaged: its programs.model.inputs"),
        ("preprocessing.prompt.bos", "last", "damaged.*preprocessing.prompt.bos"),
        ("preprocessing.prompt.suffix", "\ud800", "damaged.*preprocessing.prompt.suffix"),
        ("preprocessing.prompt.image", "<image><image>", "damaged.*preprocessing.prompt, image"),
        ("preprocessing.caption.template", "<image>", "damaged.*preprocessing.caption, template"),
        ("preprocessing.pixels.std", [1, 0, 1], "damaged.*preprocessing.pixels, std"),
        ("preprocessing.tiling", {}, "damaged.*preprocessing.tiling.tile_size is missing"),
    ],
)
def test_what_is_unknown_or_wrong_is_refused_by_name(folder, path, value, message):
    edit(folder, path, value)
    with pytest.raises(CheckpointError, match=message):
        Engine.from_pretrained(folder)


def test_an_old_manifest_of_no_released_family_is_refused(tmp_path):
    edit(folder := shutil.copytree(FROZEN["cpu-float16-blip-2"].folder, tmp_path / "export"), "model.family", "opt")
    with pytest.raises(CheckpointError, match=r"damaged.*family is 'opt'"):
        read_manifest(folder)


def paths(section, prefix=""):
    for key, value in section.items():
        if "." not in key:
            yield prefix + key
            yield from paths(value, f"{prefix}{key}.") if isinstance(value, dict) else ()


def test_any_edit_is_refused_or_noticed(folder):
    whole, written = (folder / MANIFEST).read_text(), read_manifest(folder)
    values = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2)
    values |= st.lists(values, max_size=3) | st.dictionaries(st.text(max_size=2), values, max_size=2)

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(st.sampled_from([path for path in paths(json.loads(whole)) if path != "checksums"]), values)
    def check(path, value):
        (folder / MANIFEST).write_text(whole)
        edit(folder, path, value)
        with suppress(CheckpointError):
            found = read_manifest(folder)
            assert found.is_edited or found == written

    check()


def test_a_stored_template_is_used_and_is_only_text(folder, caplog):
    template = "{question.__class__} {0} {{ 7 * 7 }} "
    edit(folder, "preprocessing.caption", {"template": f"<image>{template}{{question}}"})
    engine, image = Engine.from_pretrained(folder), np.zeros((5, 5, 3), np.uint8)
    assert f"{MANIFEST} was changed" in caplog.text
    expected = engine.logits([Prompt(f"<image>{template}a {{row}}", images=[image])])
    np.testing.assert_array_equal(engine.logits([engine.caption_prompt(image, "a {row}")]), expected)


def test_a_new_vision_family_is_one_function_and_its_export_needs_none(tmp_path, monkeypatch):
    def family(config, tensors):
        blueprint = paligemma(config, tensors)
        own = Preprocessing(PromptSpec("start", suffix=" cat"), CaptionSpec("the<image>{question}", None, "a"))
        card = replace(blueprint.vision.card, preprocessing=own)
        return replace(blueprint, vision=replace(blueprint.vision, card=card))

    _, processor = build("paligemma", tmp_path / "checkpoint")
    edit_json(tmp_path / "checkpoint" / "config.json", model_type="new")
    with monkeypatch.context() as patch:
        patch.setitem(loader.FAMILIES, "new", family)
        loaded = Engine.from_pretrained(tmp_path / "checkpoint", backend="cpu")
        loaded.export(tmp_path / "export", loop=True)
    exported = Engine.from_pretrained(tmp_path / "export")
    prompt, tokenizer = exported.caption_prompt(np.zeros((5, 5, 3), np.uint8)), processor.tokenizer
    assert prompt.token_ids == tokenizer.encode(f"{tokenizer.bos_token}the<image>a cat", add_special_tokens=False)
    np.testing.assert_array_equal(exported.logits([prompt]), loaded.logits([prompt]))
