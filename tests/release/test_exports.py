"""Exports that releases wrote still give their answers. If this fails, mend the code: users hold such folders."""

import json
import shutil

import pytest

from paddle_infer import Engine
from tests.release.answers import assert_engine_answers, assert_loop_answers, assert_step_answers
from tests.release.frozen_sets import exports
from tests.support.command import run_command
from tests.support.private_network import private_network

ON_THE_CPU = exports(lambda export: export.backend != "cuda" and export.ranks == 1)


@pytest.mark.parametrize("export", ON_THE_CPU, ids=str)
def test_through_the_engine(export):
    assert_engine_answers(Engine.from_pretrained(export.folder, device="cpu"), export)


@pytest.mark.parametrize("export", [export for export in ON_THE_CPU if export.has_plain_step], ids=str)
def test_the_step_with_paddle_alone(export):
    assert_step_answers(export)


@pytest.mark.parametrize("export", [export for export in ON_THE_CPU if export.has_loop], ids=str)
def test_the_loop_with_paddle_alone(export):
    assert_loop_answers(export)


@pytest.mark.parametrize("export", exports(lambda export: export.ranks > 1), ids=str)
def test_several_ranks(export):
    with private_network():
        assert_engine_answers(Engine.from_pretrained(export.folder, device="cpu"), export)


@pytest.mark.parametrize("export", exports(lambda export: export.folder.name == "cpu-float32-llama"), ids=str)
def test_verify_passes_it_and_a_new_export_replaces_it(export, tmp_path):
    folder = shutil.copytree(export.folder, tmp_path / "export")
    flags = ["--model", export.folder.parents[1] / "checkpoint", "--device", "cpu"]
    for command in (["verify", "--export", folder, "--skip", "quality"], ["export", "--output", folder]):
        outcome = run_command(*command, *flags)
        assert outcome.code == 0, outcome
    assert_engine_answers(Engine.from_pretrained(folder, device="cpu"), export)


@pytest.mark.parametrize(
    ("file", "option", "value"),
    [
        ("tokenizer_config.json", "split_special_tokens", True),
        ("processor_config.json", "pad_size", {"height": 9, "width": 9}),
        ("processor_config.json", "image_processor_type", "OwnImageProcessor"),
    ],
)
@pytest.mark.parametrize("export", exports(lambda export: export.folder.name == "cpu-float16-blip-2"), ids=str)
def test_an_option_that_the_release_passed_over_gives_only_a_warning(export, tmp_path, file, option, value):
    folder = shutil.copytree(export.folder, tmp_path / "export")
    values = json.loads((folder / file).read_text())
    values.get("image_processor", values)[option] = value
    (folder / file).write_text(json.dumps(values))
    with pytest.warns(UserWarning, match=f"{option} is .*The export runs without it"):
        engine = Engine.from_pretrained(folder, device="cpu")
    assert_engine_answers(engine, export)
