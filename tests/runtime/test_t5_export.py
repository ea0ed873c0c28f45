"""Exports of encoder-decoders: the encoder is a program of its own, which writes into the decoder's cache."""

import json
import shutil

import numpy as np
import pytest

from paddle_infer import Engine
from paddle_infer.errors import CheckpointError, ExportError
from paddle_infer.runtime.export.predictor import PredictorRunner
from tests.support.checkpoints import ABSENT, edit_json
from tests.support.oracle import random_prompts
from tests.support.t5 import runner_logits

PROMPTS, ANSWERS = random_prompts((70, 1, 32), 100), random_prompts((2, 41, 5), 100, seed=1)


@pytest.fixture(scope="module")
def exported(tiny_blip2_t5, tmp_path_factory):
    engine, folder = (
        Engine.from_pretrained(tiny_blip2_t5[0], weights="int8", backend="cpu"),
        tmp_path_factory.mktemp("t5"),
    )
    engine.export(folder)
    return engine, folder


def assert_same_logits(engine, folder):
    found, expected = (runner_logits(each, PROMPTS, ANSWERS) for each in (PredictorRunner(folder, 1), engine._runner))
    np.testing.assert_allclose(np.vstack(found), np.vstack(expected), atol=1e-5)


def test_blip2_with_flan_t5_is_one_export(exported):
    engine, folder = exported
    manifest = json.loads((folder / "paddle_infer.json").read_text())
    assert (manifest["format_version"], manifest["requires"]) == (3, ["native_ops", "images", "encoder"])
    assert sorted(manifest["programs"]) == ["encoder", "model", "vision"]
    assert manifest["programs"]["model"]["inputs"][-3:] == ["cache", "cross_block_tables", "cross_lengths"]
    assert_same_logits(engine, folder)


def test_a_portable_export_keeps_the_writes_of_its_encoder(tiny_t5, tmp_path):
    engine = Engine.from_pretrained(tiny_t5[0], weights="float32", backend="portable")
    engine.export(tmp_path)
    assert_same_logits(engine, tmp_path)
    # Only the embedding is stored twice.
    assert sum(file.stat().st_size for file in tmp_path.glob("*.pdiparams")) < 1.1 * engine._runner.card.weight_bytes


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("model", "encoder", ABSENT, "files disagrees .* about encoder.json"),
        ("model", "encoder", {"context_length": 0, "decoder_start_token_id": 0}, "encoder.context_length is 0"),
        ("model", "encoder", {"context_length": 9, "decoder_start_token_id": 999}, "not in the vocabulary"),
        ("programs", "encoder", ABSENT, "programs disagrees with files about encoder"),
        ("programs", "encoder", {"inputs": ["token_ids"]}, "its programs.encoder.inputs is"),
        ("programs", "encoder", {"inputs": ["sound"]}, "The encoder of .* takes sound"),
    ],
)
def test_a_manifest_that_misdescribes_the_encoder_is_refused(exported, tmp_path, section, key, value, message):
    path = shutil.copytree(exported[1], tmp_path / "copy") / "paddle_infer.json"
    edited = json.loads(path.read_text())[section] | {key: value}
    edit_json(path, **{section: {name: each for name, each in edited.items() if each is not ABSENT}})
    with pytest.raises(CheckpointError, match=message):
        PredictorRunner(path.parent, 1)


def test_damaged_weights_of_the_encoder_are_named(exported, tmp_path):
    path = shutil.copytree(exported[1], tmp_path / "copy") / "encoder.pdiparams"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    with pytest.raises(CheckpointError, match=r"encoder\.pdiparams"):
        PredictorRunner(path.parent, 1)


def test_the_loop_is_refused_by_name(exported, tmp_path):
    with pytest.raises(ExportError, match="has an encoder too"):
        exported[0].export(tmp_path / "looped", loop=True)
    assert not (tmp_path / "looped").exists()
