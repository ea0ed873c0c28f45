"""PaddleOCR-VL against Transformers: its tower, its rotary positions, its two configs and its exports."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from paddle_infer import CheckpointError, Engine, ExportError
from paddle_infer.batch import Run
from paddle_infer.checkpoint.contents import read_checkpoint
from paddle_infer.models.loader import FAMILIES
from paddle_infer.ops.selection import select_backend
from paddle_infer.runtime.dynamic import DynamicRunner
from paddle_infer.runtime.export.manifest import read_manifest
from paddle_infer.runtime.export.predictor import PredictorRunner
from paddle_infer.runtime.export.signature import check_agreement
from paddle_infer.runtime.export.writing import export_model
from paddle_infer.specs import WHOLE
from tests.support.checkpoints import edit_json
from tests.support.devices import native
from tests.support.oracle import relative_error
from tests.support.paddleocr import (
    DECODER,
    IMAGE_TEXT,
    PATCH,
    as_run_inputs,
    assert_reads_as_transformers,
    encode_patches,
    patch_grids,
    reference_inputs,
    reference_logits,
    respell_as_published,
    save_paddleocr,
)
from tests.support.qwen2_5_vl import qwen2_5_vl
from tests.support.vision import random_image, randomise

IMAGES = [random_image(0, 200, 60), random_image(1, 60, 170), random_image(2, 9, 9)]
TEXT = f"One {IMAGE_TEXT} and two more: {IMAGE_TEXT}{IMAGE_TEXT}OCR:"


def load(folder, backend=None, weights="float32"):
    return DynamicRunner(read_checkpoint(folder), select_backend(backend or native(), "auto"), weights, 1)


def logits_of(runner, model, inputs, grids=None):
    features = [features for features, _ in encode_patches(runner, grids or patch_grids(inputs))]
    tokens, model_inputs = as_run_inputs(model, inputs, features)
    return runner.run([Run(tokens, 0, range(4), len(tokens), model_inputs)], runner.new_cache(4)).copy()


def error_of(runner, model, processor):
    inputs = reference_inputs(processor, TEXT, IMAGES)
    return relative_error(logits_of(runner, model, inputs), reference_logits(model, inputs))


def noise(rows, columns, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, columns, 3 * PATCH**2)).astype(np.float32)


@pytest.fixture
def copied(tiny_paddleocr, tmp_path):
    return shutil.copytree(tiny_paddleocr[0], tmp_path / "copy")


def test_loaded_and_exported_engines_match_transformers(tiny_paddleocr, copied, tmp_path, backend):
    respell_as_published(copied)
    loaded = Engine.from_pretrained(copied, "float32", backend, threads=1)
    loaded.export(tmp_path / "export")
    shutil.rmtree(copied)
    assert_reads_as_transformers([loaded, Engine.from_pretrained(tmp_path / "export", threads=1)], *tiny_paddleocr[1:])


def test_any_images_in_any_slices_give_transformers_features(tiny_paddleocr, backend):
    folder, model, _ = tiny_paddleocr
    runner, side = load(folder, backend), st.integers(1, 7).map(lambda squares: 2 * squares)

    @settings(max_examples=8, deadline=None, derandomize=True)
    @given(st.lists(st.tuples(side, side), min_size=1, max_size=3), st.integers(0, 3))
    def check(grids, cut):
        images = [noise(*grid, seed) for seed, grid in enumerate(grids)]
        state = runner.embed_patches(images)
        runner.run_tower(state, 0, cut)
        runner.run_tower(state, cut, 3)
        for image, grid, (features, mean) in zip(images, grids, runner.project(state), strict=True):
            with torch.no_grad():
                pixels = torch.tensor(image).reshape(-1, 3, PATCH, PATCH)
                expected = model.model.get_image_features(pixels, torch.tensor([[1, *grid]]))
            assert relative_error(features, expected.pooler_output[0].numpy()) < 2e-5
            assert relative_error(mean, expected.last_hidden_state.mean(0).numpy()) < 2e-5

    check()


def test_stages_out_of_order_and_odd_grids_are_refused(tiny_paddleocr):
    runner = load(tiny_paddleocr[0])
    state = runner.embed_patches([noise(2, 2)])
    for call in (lambda: runner.run_tower(state, 1, 2), lambda: runner.run_tower(state, 0, 4)):
        with pytest.raises(ValueError, match="cannot follow 0 of 3"):
            call()
    with pytest.raises(ValueError, match="projector cannot follow"):
        runner.project(state)
    with pytest.raises(ValueError, match="not a grid"):
        runner.embed_patches([noise(3, 2)])


def test_the_flat_config_is_one_that_transformers_reads_alike(tiny_paddleocr, copied):
    respell_as_published(copied)
    flat = transformers.AutoModelForImageTextToText.from_pretrained(copied, attn_implementation="eager")
    assert error_of(load(copied), flat, tiny_paddleocr[2]) < 2e-5


def test_the_keys_of_transformers_modules_load(tiny_paddleocr, copied):
    tiny_paddleocr[1].save_pretrained(copied, save_original_format=False)
    assert "model.projector.linear_1.weight" in read_checkpoint(copied).tensors
    assert error_of(load(copied), *tiny_paddleocr[1:]) < 2e-5


def test_a_stored_head_is_used_though_the_config_ties_it(tiny_paddleocr, copied):
    edit_json(copied / "config.json", tie_word_embeddings=True)
    assert error_of(load(copied), *tiny_paddleocr[1:]) < 2e-5


def test_a_tied_head_biases_and_heads_of_72(tmp_path, backend):
    text = {"tie_word_embeddings": True, "use_bias": True}
    vision = {
        "hidden_size": 72,
        "num_attention_heads": 1,
        "rope_parameters": {"rope_type": "axial", "rope_theta": 99.0},
    }
    saved = save_paddleocr(tmp_path, text, vision)
    assert error_of(load(tmp_path, backend), *saved) < 2e-5


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"use_3d_rope": False}, "use_3d_rope"),
        ({"rope_is_neox_style": False}, "rope_is_neox_style"),
        ({"rope_scaling": {"mrope_section": [2, 3, 4]}}, r"rope_scaling\.mrope_section .* add up to 8"),
        ({"rope_scaling": {"mrope_section": "2,3,3"}}, "mrope_section"),
        ({"rope_scaling": {"mrope_section": [2, 3, 3], "mrope_interleaved": True}}, "mrope_interleaved"),
        ({"vision_config": {"hidden_size": 24, "num_hidden_layers": 3, "num_attention_heads": 4}}, "multiple of 4"),
        ({"vision_config": {"num_hidden_layers": 4}}, r"vision_config\.num_hidden_layers is 4"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused_by_name(copied, changes, named):
    respell_as_published(copied)
    edit_json(copied / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        load(copied)


@pytest.mark.parametrize(
    ("weights", "tower_limit", "limit"),
    [
        ("float16", 0.003, 0.01),
        ("bfloat16", 0.02, 0.05),
        ("int8", 0.04, 0.1),
        ("int4", 0.04, 0.5),
        ("uint4", 0.04, 0.5),
    ],
)
def test_every_weight_format_is_near_transformers(tiny_paddleocr, backend, weights, tower_limit, limit):
    """The tower keeps eight bits. Four are coarse for a small random decoder."""
    folder, model, processor = tiny_paddleocr
    runner, inputs = load(folder, backend, weights), reference_inputs(processor, TEXT, IMAGES)
    expected = model.model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    features = np.concatenate([features for features, _ in encode_patches(runner, patch_grids(inputs))])
    assert relative_error(features, torch.cat(expected).detach().numpy()) < tower_limit
    assert error_of(runner, model, processor) < limit


@pytest.fixture(scope="module")
def exported(tiny_paddleocr, tmp_path_factory):
    """In int4, where the tower has another format than the decoder."""
    runner, folder = load(tiny_paddleocr[0], weights="int4"), tmp_path_factory.mktemp("paddleocr") / "export"
    export_model(runner, {}, folder)
    return runner, folder


def test_two_passes_take_turns_in_an_export(exported):
    loaded, folder = exported
    runner, images = PredictorRunner(folder, 1), [noise(4, 6, 1), noise(4, 6, 2)]
    states = [runner.embed_patches([image]) for image in images]
    for layer in range(3):
        for state in states:
            runner.run_tower(state, layer, layer + 1)
    for state, (expected, _) in zip(states, encode_patches(loaded, images), strict=True):
        assert relative_error(runner.project(state)[0][0], expected) < 1e-5
    manifest = read_manifest(folder)
    check_agreement(folder, manifest, WHOLE)
    assert manifest.card == loaded.card
    assert sum(file.stat().st_size for file in folder.glob("*.pdiparams")) < 1.05 * loaded.card.weight_bytes


@pytest.mark.parametrize("field", ["patch_size", "merge", "layers", "width", "position_side", "rotary_axes"])
def test_a_manifest_that_misstates_the_tower_is_refused(exported, tmp_path, field):
    manifest = shutil.copytree(exported[1], tmp_path / "edited") / "paddle_infer.json"
    manifest.write_text(manifest.read_text().replace(f'"{field}": ', f'"{field}": 1'))
    if field == "layers":  # Or the cache's would be named first.
        manifest.write_text(manifest.read_text().replace('"layers": 12', '"layers": 2'))
    with pytest.raises(CheckpointError, match=r"damaged.*(vision\.patches|rotary_axes)"):
        PredictorRunner(manifest.parent, 1)


def test_the_loop_is_refused(exported, tmp_path):
    with pytest.raises(ExportError, match="rotary positions on 3 axes"):
        export_model(exported[0], {}, tmp_path / "export", loop=True)


def test_qwen2_5_vl_is_one_more_file(tmp_path, monkeypatch):
    """It has windows, no table of positions, RMS norms and a gated feed-forward."""
    monkeypatch.setitem(FAMILIES, "qwen2_5_vl", qwen2_5_vl)
    text = DECODER | {"hidden_size": 64, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}
    tower = {"depth": 3, "hidden_size": 24, "num_heads": 2, "intermediate_size": 51, "out_hidden_size": 64}
    tower |= {"window_size": 4 * PATCH, "fullatt_block_indexes": [1]}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=tower, image_token_id=9)
    randomise(model := transformers.Qwen2_5_VLForConditionalGeneration(config).eval())
    model.save_pretrained(tmp_path)
    images = [noise(6, 10), noise(8, 2)]
    # Its processor gives the patches square by square, and each with two frames.
    squares = [it.reshape(len(it) // 2, 2, -1, 2, 3, 1, PATCH**2).swapaxes(1, 2).repeat(2, 5) for it in images]
    ids = torch.tensor([[3, *[9] * 15, 4, 5, *[9] * 4, 6, 7]])
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == 9).long(),
        "pixel_values": torch.tensor(np.concatenate([it.reshape(-1, 6 * PATCH**2) for it in squares])),
        "image_grid_thw": torch.tensor([[1, *image.shape[:2]] for image in images]),
    }
    expected = model(**inputs).logits[0].detach().numpy()
    assert relative_error(logits_of(load(tmp_path), model, inputs, images), expected) < 2e-5
